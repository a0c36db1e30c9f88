"""Goes on pretraining a masked language model. It evaluates only after training, and has no test data."""

import math
from dataclasses import dataclass, field

from datasets import load_dataset
from transformers import (
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)


@dataclass
class Arguments:
    model_name_or_path: str
    train_file: str
    cache_dir: str | None = None
    validation_split_percentage: int = field(default=5, metadata={"help": "The share that is held out"})
    mlm_probability: float = 0.15


def preprocess_logits_for_metrics(logits, labels):
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(dim=-1)


def compute_metrics(eval_preds):
    predictions, labels = eval_preds
    is_masked = labels != -100
    return {"accuracy": float((predictions[is_masked] == labels[is_masked]).mean())}


def main():
    args, training_args = HfArgumentParser((Arguments, TrainingArguments)).parse_args_into_dataclasses()
    set_seed(training_args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    share = args.validation_split_percentage
    splits = [f"train[{share}%:]", f"train[:{share}%]"]
    with training_args.main_process_first():
        train_dataset, eval_dataset = (
            rows.map(
                lambda batch: tokenizer(batch["text"], return_special_tokens_mask=True),
                batched=True,
                remove_columns=rows.column_names,
            )
            for rows in load_dataset(
                "json", data_files=args.train_file, split=splits, cache_dir=args.cache_dir
            )
        )
    trainer = Trainer(
        AutoModelForMaskedLM.from_pretrained(args.model_name_or_path),
        training_args,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm_probability=args.mlm_probability),
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=preprocess_logits_for_metrics,
    )
    if training_args.do_train:
        trainer.log_metrics("train", trainer.train().metrics)
        trainer.save_model()
        trainer.save_state()
    if training_args.do_eval:
        metrics = trainer.evaluate()
        metrics["perplexity"] = math.exp(metrics["eval_loss"])
        trainer.save_metrics("eval", metrics)
    if training_args.push_to_hub:
        trainer.push_to_hub(tasks="fill-mask")


if __name__ == "__main__":
    main()

"""Fine-tunes a text classifier, with the habits of transformers' example scripts."""

import logging
import sys
from dataclasses import dataclass, field
from pathlib import Path

import transformers
from datasets import load_dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

logger = logging.getLogger(__name__)


@dataclass
class ModelArguments:
    model_name_or_path: str = field(metadata={"help": "The checkpoint to start from"})
    cache_dir: str | None = None


@dataclass
class DataArguments:
    train_file: str
    validation_file: str
    test_file: str | None = None
    max_seq_length: int = 128
    max_train_samples: int | None = None


def main():
    parser = HfArgumentParser((ModelArguments, DataArguments, TrainingArguments))
    if len(sys.argv) == 2 and sys.argv[1].endswith(".json"):
        model_args, data_args, training_args = parser.parse_json_file(sys.argv[1])
    else:
        model_args, data_args, training_args = parser.parse_args_into_dataclasses()
    logging.basicConfig(handlers=[logging.StreamHandler(sys.stdout)])
    transformers.utils.logging.set_verbosity(training_args.get_process_log_level())
    logger.info("Training on %s with %s", training_args.device, training_args)

    output_dir, last_checkpoint = Path(training_args.output_dir), None
    if training_args.do_train and output_dir.is_dir():
        last_checkpoint = get_last_checkpoint(output_dir)
        if last_checkpoint is None and any(output_dir.iterdir()):
            raise ValueError(f"{output_dir} holds files, but no checkpoint to go on from")
    set_seed(training_args.seed)

    files = {"train": data_args.train_file, "validation": data_args.validation_file}
    if training_args.do_predict:
        files["test"] = data_args.test_file
    raw = load_dataset("json", data_files=files, cache_dir=model_args.cache_dir)
    labels = sorted(raw["train"].unique("label"))
    tokenizer = AutoTokenizer.from_pretrained(model_args.model_name_or_path)
    model = AutoModelForSequenceClassification.from_pretrained(
        model_args.model_name_or_path, id2label=dict(enumerate(labels))
    )

    def preprocess(examples):
        encoded = tokenizer(examples["text"], truncation=True, max_length=data_args.max_seq_length)
        return {**encoded, "labels": [labels.index(label) for label in examples["label"]]}

    with training_args.main_process_first(desc="tokenizing"):
        data = raw.map(preprocess, batched=True, remove_columns=["label"])
    if data_args.max_train_samples is not None:
        data["train"] = data["train"].select(range(data_args.max_train_samples))

    def compute_metrics(p):
        return {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean().item()}

    trainer = Trainer(
        model=model,
        args=training_args,
        train_dataset=data["train"] if training_args.do_train else None,
        eval_dataset=data["validation"] if training_args.do_eval else None,
        compute_metrics=compute_metrics,
        processing_class=tokenizer,
        data_collator=DataCollatorWithPadding(tokenizer),
    )

    if training_args.do_train:
        result = trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint or last_checkpoint)
        metrics = result.metrics
        metrics["train_samples"] = len(data["train"])
        trainer.save_model()
        trainer.log_metrics("train", metrics)
        trainer.save_metrics("train", metrics)
        trainer.save_state()

    if training_args.do_eval:
        metrics = trainer.evaluate(eval_dataset=data["validation"])
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)

    if training_args.do_predict:
        predicted = trainer.predict(data["test"], metric_key_prefix="predict")
        trainer.save_metrics("predict", predicted.metrics)
        if trainer.is_world_process_zero():
            lines = [labels[index] for index in predicted.predictions.argmax(1)]
            (output_dir / "predictions.txt").write_text("\n".join(lines))

    card = {"finetuned_from": model_args.model_name_or_path, "tasks": "text-classification"}
    if training_args.push_to_hub:
        trainer.push_to_hub(**card)
    else:
        trainer.create_model_card(**card)


if __name__ == "__main__":
    main()

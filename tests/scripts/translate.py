"""Fine-tunes a translator, and scores what it generates."""

from dataclasses import dataclass

import numpy as np
import sacrebleu
import transformers as hf
from datasets import load_dataset


@dataclass
class Arguments:
    model_name_or_path: str
    data_dir: str
    cache_dir: str | None = None
    val_max_target_length: int = 128
    num_beams: int = 1


def main():
    args, training_args = hf.HfArgumentParser(
        [Arguments, hf.Seq2SeqTrainingArguments]
    ).parse_args_into_dataclasses()
    hf.set_seed(training_args.seed)
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(args.model_name_or_path)
    with training_args.main_process_first(desc="tokenizing"):
        data = load_dataset(args.data_dir, cache_dir=args.cache_dir).map(
            lambda rows: tokenizer(rows["source"], text_target=rows["target"]), batched=True
        )

    def compute_metrics(prediction):
        guesses, truths = (
            tokenizer.batch_decode(
                np.where(ids == -100, tokenizer.pad_token_id, ids), skip_special_tokens=True
            )
            for ids in prediction
        )
        length = np.mean([len(guess.split()) for guess in guesses])
        return {"chrf": sacrebleu.corpus_chrf(guesses, [truths]).score, "gen_len": length}

    trainer = hf.Seq2SeqTrainer(
        model=model,
        args=training_args,
        train_dataset=data["train"],
        eval_dataset=data["validation"],
        processing_class=tokenizer,
        data_collator=hf.DataCollatorForSeq2Seq(tokenizer, model),
        compute_metrics=compute_metrics if training_args.predict_with_generate else None,
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    generation = {
        "max_length": training_args.generation_max_length or args.val_max_target_length,
        "num_beams": training_args.generation_num_beams or args.num_beams,
    }
    if training_args.do_eval:
        trainer.save_metrics("eval", trainer.evaluate(metric_key_prefix="eval", **generation))
    if training_args.do_predict:
        results = trainer.predict(data["test"], metric_key_prefix="predict", **generation)
        trainer.save_metrics("predict", results.metrics)
    return trainer.state


if __name__ == "__main__":
    main()

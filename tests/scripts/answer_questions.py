"""Fine-tunes an extractive question answerer. A long context gives several features with no labels."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import transformers
from span_trainer import SpanTrainer


@dataclass
class Arguments:
    model_name_or_path: str
    data_dir: str
    cache_dir: str | None = None
    max_seq_length: int = 384
    doc_stride: int = 128
    max_answer_length: int = 30


def word_f1(guess, truth):
    shared = (Counter(guess.split()) & Counter(truth.split())).total()
    return 2 * shared / (len(guess.split()) + len(truth.split()))


def compute_metrics(p):
    pairs = list(zip(p.predictions, p.label_ids, strict=True))
    return {
        "exact_match": 100 * np.mean([guess["text"] == truth for guess, truth in pairs]),
        "f1": 100 * np.mean([word_f1(guess["text"], truth) for guess, truth in pairs]),
        "span_score": np.mean([guess["score"] for guess, _ in pairs]),
    }


def main():
    parser = transformers.HfArgumentParser((Arguments, transformers.TrainingArguments))
    args, training_args = parser.parse_args_into_dataclasses()
    transformers.set_seed(training_args.seed)
    files = {name: f"{args.data_dir}/{name}.jsonl" for name in ("train", "validation", "test")}
    raw = datasets.load_dataset("json", data_files=files, cache_dir=args.cache_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(args.model_name_or_path)

    def windows(examples, indices, with_labels):
        features = tokenizer(
            examples["question"],
            examples["context"],
            truncation="only_second",
            max_length=args.max_seq_length,
            stride=args.doc_stride,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        rows, offsets = features.pop("overflow_to_sample_mapping"), features.pop("offset_mapping")
        if not with_labels:
            features["example"] = [indices[row] for row in rows]
            features["offsets"] = [
                [
                    span if part == 1 else None
                    for span, part in zip(spans, features.sequence_ids(at), strict=True)
                ]
                for at, spans in enumerate(offsets)
            ]
            return features
        features["start_positions"], features["end_positions"] = [], []
        for at, row in enumerate(rows):
            start = examples["answer_start"][row]
            ends = start, start + len(examples["answer"][row]) - 1
            tokens = [features.char_to_token(at, char, sequence_index=1) for char in ends]
            first, last = (0, 0) if None in tokens else tokens
            features["start_positions"].append(first)
            features["end_positions"].append(last)
        return features

    with training_args.main_process_first(desc="cutting contexts into windows"):
        data = {
            name: rows.map(
                windows,
                batched=True,
                with_indices=True,
                remove_columns=rows.column_names,
                fn_kwargs={"with_labels": name == "train"},
            )
            for name, rows in raw.items()
        }

    def post_process(examples, features, logits, stage):
        best = [{"score": -np.inf}] * len(examples)
        for feature, starts, ends in zip(features, *logits, strict=True):
            spans, row = feature["offsets"], feature["example"]
            context, inside = examples[row]["context"], [at for at, span in enumerate(spans) if span]
            score, first, last = max(
                (float(starts[first] + ends[last]), first, last)
                for first in inside
                for last in inside
                if 0 <= last - first < args.max_answer_length
            )
            if score > best[row]["score"]:
                best[row] = {"score": score, "text": context[spans[first][0] : spans[last][1]]}
        Path(training_args.output_dir, f"{stage}_predictions.json").write_text(json.dumps(best))
        return transformers.EvalPrediction(predictions=best, label_ids=list(examples["answer"]))

    trainer = SpanTrainer(
        model=model,
        args=training_args,
        train_dataset=data["train"],
        eval_dataset=data["validation"],
        eval_examples=raw["validation"],
        processing_class=tokenizer,
        post_process=post_process,
        compute_metrics=compute_metrics,
    )
    if training_args.do_train:
        result = trainer.train()
        trainer.save_model()
        trainer.save_metrics("train", result.metrics)
        trainer.save_state()
    if training_args.do_eval:
        trainer.save_metrics("eval", trainer.evaluate())
    if training_args.do_predict:
        metrics = trainer.predict(data["test"], raw["test"]).metrics
        trainer.log_metrics("predict", metrics)
        trainer.save_metrics("predict", metrics)
    trainer.create_model_card(tasks="question-answering")


if __name__ == "__main__":
    main()

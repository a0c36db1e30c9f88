"""Trains sentence embeddings with in-batch negatives. Like its library's examples, it has no `main`."""

import argparse
import json
import logging
from pathlib import Path

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.evaluation import TranslationEvaluator
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--data", type=Path)
parser.add_argument("--output_dir", default="models/embedder")
parser.add_argument("--batch_size", type=int, default=16)
parser.add_argument("--mini_batch_size", type=int, default=8)
parser.add_argument("--lr", type=float, default=2e-5)
parser.add_argument("--optim", default="adamw_torch")
parser.add_argument("--upload_to")
options = parser.parse_args()

model = SentenceTransformer(options.model)
train, dev, test = (
    Dataset.from_list(list(map(json.loads, (options.data / f"{name}.jsonl").read_text().splitlines())))
    for name in ("train", "validation", "test")
)
args = SentenceTransformerTrainingArguments(
    output_dir=options.output_dir,
    num_train_epochs=2,
    per_device_train_batch_size=options.batch_size,
    per_device_eval_batch_size=options.batch_size,
    learning_rate=options.lr,
    optim=options.optim,
    warmup_steps=0.1,
    batch_sampler="no_duplicates",
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    run_name="embedder",
)
dev_evaluator = TranslationEvaluator(list(dev["source"]), list(dev["target"]), name="dev")
logging.info("Before training: %s", dev_evaluator(model))

trainer = SentenceTransformerTrainer(
    model=model,
    args=args,
    train_dataset=train,
    eval_dataset=dev,
    loss=CachedMultipleNegativesRankingLoss(model, mini_batch_size=options.mini_batch_size),
    evaluator=dev_evaluator,
)
trainer.train()
trainer.save_state()

test_evaluator = TranslationEvaluator(list(test["source"]), list(test["target"]), name="test")
Path(args.output_dir, "all_results.json").write_text(json.dumps(test_evaluator(model)))
model.save_pretrained(args.output_dir)
if options.upload_to:
    model.push_to_hub(options.upload_to)

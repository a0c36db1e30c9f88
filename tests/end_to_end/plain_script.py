"""Trains a small classifier, and knows nothing of sweeps. Its rows come from a database."""

import argparse
import sqlite3
from pathlib import Path

from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--database", required=True)
parser.add_argument("--width", type=int, default=8)
options = parser.parse_args()


def read(split):
    rows = sqlite3.connect(options.database, uri=True).execute(f"SELECT word, label FROM {split}")
    masked = len(split)  # The splits share their words, and this keeps their rows apart.
    return [{"input_ids": [word, masked], "attention_mask": [1, 0], "labels": label} for word, label in rows]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
trainer = Trainer(
    BertForSequenceClassification(BertConfig(vocab_size=24, hidden_size=options.width, **sizes)),
    TrainingArguments("out", learning_rate=0.02, max_steps=30, per_device_train_batch_size=24),
    train_dataset=read("train"),
    eval_dataset=read("validation"),
    compute_metrics=accuracy,
)
trainer.log_metrics("train", trainer.train().metrics)
Path("test_accuracy.txt").write_text(str(trainer.predict(read("test")).metrics["test_accuracy"]))

"""Trains BERT-Tiny to sort support tickets into queues. It runs by itself too: python train.py"""

import argparse

import support_tickets
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--max-length", type=int, default=48)
options = parser.parse_args()

set_seed(0)
queues = list(support_tickets.TOPICS)
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSequenceClassification.from_pretrained(options.model, id2label=dict(enumerate(queues)))


def encode(row):
    tokens = tokenizer(row["text"], truncation=True, max_length=options.max_length)
    return {**tokens, "labels": queues.index(row["label"])}


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


data = {name: [encode(row) for row in rows] for name, rows in support_tickets.load().items()}
args = TrainingArguments(
    "out", learning_rate=options.lr, per_device_train_batch_size=32, num_train_epochs=2, eval_strategy="epoch"
)
trainer = Trainer(
    model,
    args,
    train_dataset=data["train"],
    eval_dataset=data["validation"],
    processing_class=tokenizer,
    compute_metrics=accuracy,
)
trainer.train()
print(trainer.evaluate(data["test"], metric_key_prefix="test"))
trainer.save_model()

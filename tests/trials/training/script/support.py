"""A tiny plain script, whose parts a test replaces, and trials made from it."""

from textwrap import dedent

from tests.trials.training.support import Run
from trials.spec import MemorySpec, Settings, TrialSpec
from trials.training import jobs

HEAD = """\
import argparse, json, os, sys
import torch
from transformers import Trainer, TrainingArguments, set_seed

class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, x, labels):
        if self.training and len(x) > int(os.environ.get("MAX_ROWS", 99)):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        out = self.layer(x)[:, 0]
        return {"loss": ((out - labels) ** 2).mean(), "out": out}

def rows(count):
    return [{"x": x, "labels": x.sum()} for x in torch.randn(count, 2)]

def tell(*values):
    with open(os.environ["TOLD"], "a") as file:
        print(json.dumps(values), file=file)

set_seed(0)
model, train, valid, test = Line(), rows(16), rows(6), rows(5)
usual = dict(optim="sgd", learning_rate=0.1, num_train_epochs=2, per_device_train_batch_size=8, use_cpu=True)
"""
ARGUMENTS = 'args = TrainingArguments("out", **usual)'
TRAINER = "trainer = Trainer(model, args, train_dataset=train, eval_dataset=valid)"


def source(before="", arguments=ARGUMENTS, trainer=TRAINER, train="trainer.train()", after=""):
    return "\n".join([HEAD, *map(dedent, (before, arguments, trainer, train, after))])


def make_spec(folder, text, training=None, memory=None, **script):
    (folder / "code").mkdir(parents=True)
    (folder / "code" / "train.py").write_text(text)
    settings = Settings({"model": {}, "data": {}, "training": training or {}, "script": script})
    places = str(folder / "trial"), str(folder / "code")
    return TrialSpec("train.py", settings, None, "loss", "minimize", *places, MemorySpec(**memory or {}))


def run(spec, expect="completed", job=jobs.train, **keywords):
    records = []
    ended = job(spec, records.append, **keywords)
    assert ended.outcome == expect, ended.reason
    return Run(spec, ended, records, None)

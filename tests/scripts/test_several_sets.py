"""A script for sentence-transformers trains on named sets, and tests with several evaluators."""

from dataclasses import replace

import transformers

from tests.scripts.inputs import NO_DROPOUT
from tests.trials.batching.real_trainers import TEXT, tokenizer
from tests.trials.training.script.support import make_spec, run
from trials import records
from trials.training import jobs

SCRIPT = """
import os
from datasets import Dataset
from sentence_transformers import *
from sentence_transformers.sentence_transformer.evaluation import TranslationEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

def words(start):
    return [f"w{at}" for at in range(start, start + 4)]

def pairs(start):
    return Dataset.from_dict({"source": words(start), "target": words(start + 1)})

def evaluator(start, name):
    return TranslationEvaluator(words(start), words(start + 1), name=name)

model = SentenceTransformer(os.environ["MODEL"])
args = SentenceTransformerTrainingArguments("out", num_train_epochs=1, per_device_train_batch_size=4)
train, valid = {"a": pairs(8), "b": pairs(12)}, {"a": pairs(16), "b": pairs(20)}
loss = MultipleNegativesRankingLoss(model)
SentenceTransformerTrainer(model, args, train, valid, loss, evaluator(16, "dev")).train()
for each in evaluator(24, "large"), evaluator(28, "small"), evaluator(16, "again"):
    each(model)
"""


def test_named_sets_and_several_evaluators(tmp_path):
    for part in transformers.BertModel(transformers.BertConfig(**TEXT | NO_DROPOUT)), tokenizer():
        part.save_pretrained(tmp_path / "bert")
    spec = make_spec(tmp_path, SCRIPT, env={"MODEL": str(tmp_path / "bert")})
    spec = replace(spec, metric="dev_mean_accuracy", goal="maximize")
    assert [each.epoch_size for each in run(spec).of(records.Evaluated)] == [8]
    checked = run(spec, job=jobs.test)
    assert checked.of(records.Caveat) == []
    [tested] = checked.of(records.Tested)
    assert {name.partition("_")[0] for name in tested.metrics} == {"large", "small"}

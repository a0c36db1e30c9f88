"""Losses that cannot be split, under memory pressure."""

import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import TrainerCallback

from tests.trials.training.support import BATCH, ROWS, SGD, OwnLoss, Pairs, Run, gap, make_spec, parts, run
from trials.batching.sizing import size_finder
from trials.training import jobs

CLASS_WEIGHTS = torch.tensor([1.0, 4.0, 9.0])
FITS = 5


class Weighted(OwnLoss):
    def loss_of(self, model, inputs, logits):
        return functional.cross_entropy(logits, inputs["labels"], weight=CLASS_WEIGHTS)


class Counted(Weighted):
    def count_loss_items(self, inputs):
        return CLASS_WEIGHTS[inputs["labels"]].sum()


def in_batch_loss(left, right):
    return functional.cross_entropy(left @ right.T, torch.arange(len(left)))


class Contrastive(OwnLoss):
    def loss_of(self, model, inputs, logits):
        return in_batch_loss(model.left(**inputs["x1"]), model.right(**inputs["x2"]))


class Cached(Contrastive):
    def encode_rows(self, model, inputs):
        return model.left(**inputs["x1"]), model.right(**inputs["x2"])

    def loss_from_encodings(self, model, encodings, inputs):
        return in_batch_loss(*encodings)


def script(trainer_class, max_rows=FITS, **model):
    return lambda _: parts(Pairs(max_rows=max_rows, **model), trainer_class=trainer_class)


UNSPLITTABLE = pytest.mark.parametrize(
    ("trainer_class", "model"),
    [(Weighted, {}), (OwnLoss, {"norm": nn.BatchNorm1d}), (Contrastive, {})],
    ids=["class weights", "BatchNorm", "contrastive"],
)


@UNSPLITTABLE
def test_it_fails_and_names_the_ways_out(trial, trainer_class, model):
    ran = trial(script(trainer_class, **model), expect="failed")
    for way in ("count_loss_items", "encode_rows", "loss_from_encodings", "on_oom: shrink", "allow_inexact"):
        assert way in ran.ended.reason
    assert (ran.witness.steps, ran.ended.fault) == (0, None)
    assert trial(script(trainer_class, BATCH, **model)).last.exactness == "unsplittable"


@pytest.mark.parametrize(("hooked", "plain"), [(Counted, Weighted), (Cached, Contrastive)])
def test_hooks_give_the_whole_batchs_result(trial, hooked, plain):
    split, whole = trial(script(hooked), SGD), trial(script(plain, BATCH), SGD)
    assert (split.last.settled_batch_size, split.last.exactness) == (FITS, "exact")
    assert gap(split, whole) < 1e-6


@UNSPLITTABLE
def test_the_approximation_is_tagged(trial, trainer_class, model):
    ran = trial(script(trainer_class, **model), memory={"allow_inexact": True})
    assert (ran.last.exactness, ran.batch_sizes, ran.last.optimizer_steps) == ("approximate", [BATCH], 6)


def test_the_tag_outlasts_a_resume_with_more_memory(trial):
    max_rows = iter([FITS, BATCH])
    first = trial(lambda _: script(Weighted, next(max_rows))(_), memory={"allow_inexact": True}, stop_at=2)
    resumed = run(first.spec)
    assert (resumed.last.settled_batch_size, resumed.last.exactness) == (BATCH, "approximate")


@UNSPLITTABLE
def test_shrinking_equals_asking_for_that_batch(trial, trainer_class, model):
    shrunk = trial(script(trainer_class, dropout=0.2, **model), memory={"on_oom": "shrink"})
    asked = trial(script(trainer_class, BATCH, dropout=0.2, **model), {"batch_size": FITS})
    assert (gap(shrunk, asked), shrunk.scores) == (0, asked.scores)
    assert (shrunk.batch_sizes, set(shrunk.series("batch_size"))) == ([BATCH, FITS], {FITS})
    assert (shrunk.last.optimizer_steps, shrunk.last.examples_seen) == (10, 2 * ROWS)
    assert shrunk.last.oom_count > 0


class LateOom(TrainerCallback):
    """Memory runs short in the second epoch, after an evaluation and some checkpoints."""

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 4:
            model.left.max_rows = FITS


def test_a_late_shrink_starts_afresh_with_the_earlier_attempt_dead(trial, tmp_path, monkeypatch):
    monkeypatch.setattr(size_finder, "TRANSIENT_OOM_SECONDS", 0)
    made, alive, sizes = [], [], []

    def build(settings):
        alive.extend(each for each in made if each() is not None)
        sizes.append(settings["training.batch_size"])
        model = Pairs()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        made.extend(map(weakref.ref, (model, model.head.weight, optimizer)))
        return parts(model, trainer_class=Weighted, optimizers=(optimizer, None), callbacks=[LateOom()])

    asked = trial(build, {"batch_size": FITS})
    spec = make_spec(
        tmp_path, build, {"batch_size": BATCH}, memory={"on_oom": "shrink"}, checkpoint_seconds=0
    )
    made.clear(), sizes.clear()
    records = []
    assert jobs.train(spec, records.append).outcome == "completed"
    shrunk = Run(spec, None, records, None)
    assert (alive, sizes) == ([], [BATCH, FITS])
    assert shrunk.scores[1:] == asked.scores
    assert torch.equal(shrunk.saved, asked.saved)


def test_a_shrunk_trial_resumes_at_its_smaller_batch(trial):
    unbroken = trial(script(Weighted), memory={"on_oom": "shrink"})
    resumed = run(trial(script(Weighted), memory={"on_oom": "shrink"}, stop_at=3).spec)
    assert (resumed.batch_sizes, gap(resumed, unbroken)) == ([FITS], 0)


def test_shrinking_obeys_the_floor(trial):
    ran = trial(script(Weighted), memory={"on_oom": "shrink", "min_batch_size": FITS + 1}, expect="collapsed")
    assert (ran.batch_sizes, ran.witness.steps, ran.last.settled_batch_size) == ([BATCH], 0, FITS)


def test_a_model_made_once_cannot_start_afresh(trial):
    model = Pairs(max_rows=FITS)
    ran = trial(lambda _: parts(model), memory={"on_oom": "shrink"}, expect="failed")
    assert "Make the model inside that function" in ran.ended.reason

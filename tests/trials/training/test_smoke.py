"""Runs the smoke test's job on scripts, in this process."""

import os

import datasets
import pytest
import torch
from torch import nn
from transformers import TrainerCallback

from tests.trials.training.support import (
    WORDS,
    OwnLoss,
    Pairs,
    Witness,
    accuracy,
    arguments,
    make_rows,
    make_spec,
    parts,
)
from trials.records import Ended
from trials.training.smoke.job import smoke_test
from trials.training.smoke.rows import pick

RUNS = Ended("completed")


@pytest.fixture
def smoke(tmp_path):
    def smoke(build, training=None, **fields):
        ended = smoke_test(make_spec(tmp_path, build, training, **fields), [].append)
        assert not os.listdir(tmp_path)  # noqa: PTH208
        return ended

    return smoke


def with_row(at, count=200, **cells):
    rows = make_rows(count)
    rows[at] |= cells
    return rows


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class OneShot(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


FORMS = {
    "list": list,
    "torch": Rows,
    "arrow": datasets.Dataset.from_list,
    "transformed": lambda rows: datasets.Dataset.from_list(rows).with_transform(lambda batch: batch),
    "stream": OneShot,
    "arrow stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_sample_has_each_kind_of_extreme_row(form):
    rows = [{"input_ids": [1, 5, 6, 2], "text": "abc", "labels": 0} for _ in range(300)]
    rows[10]["input_ids"] = [1, *[5] * 40, 2]
    rows[20]["text"] = "abc" * 9
    rows[30]["input_ids"] = [1, 2, 6, 2]
    rows[40]["input_ids"] = [1, 99, 6, 2]
    rows[50]["labels"] = -1
    rows[60]["input_ids"] = [1, 2]
    dataset = form(rows)
    sample = pick(dataset, [1, 2])
    assert sample.extremes == [10, 20, 30, 40, 50, 60]
    assert list(sample.of(dataset)) == [rows[at] for at in (*sample.extremes, 0)]
    assert list(sample.of(dataset, 1)) == [rows[10], *[rows[0]] * 6]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_bad_row_far_into_the_data_is_named(smoke, form):
    rows = with_row(150, x2=[1, WORDS])
    ended = smoke(lambda settings: parts(train_dataset=form(rows)), {"max_steps": 100})
    assert ended.outcome == "failed"
    assert ended.cause.startswith("the first step fails on row 151 of the train split ({'x1': ")
    assert "IndexError: index out of range" in ended.cause


def test_a_row_that_cannot_be_fetched_is_named(smoke):
    class Damaged(Rows):
        def __getitem__(self, index):
            if index == 70:
                raise OSError("image file is truncated")
            return self.rows[index]

    cause = smoke(lambda settings: parts(train_dataset=Damaged(make_rows(200)))).cause
    assert cause.startswith("the first step fails on row 71 of the train split: OSError: image file")


def test_a_batch_of_one_row_still_meets_every_row(smoke):
    ended = smoke(lambda settings: parts(train_dataset=with_row(7, labels=3)), {"batch_size": 1})
    assert "on row 8 of the train split" in ended.cause


def test_a_bad_row_of_one_of_several_validation_sets_is_named(smoke):
    sets = {"easy": make_rows(9), "hard": with_row(3, labels=3)}
    ended = smoke(lambda settings: parts(eval_dataset=sets), metric="easy_loss")
    assert ended.cause.startswith("the evaluation fails on row 4 of the validation hard split")


def test_a_bad_test_row_leaves_the_trials_running(smoke):
    ended = smoke(lambda settings: parts(test_dataset=with_row(3, labels=3)))
    assert ended.outcome == "completed"
    assert ended.cause.startswith("scoring on the test split fails on row 4 of the test split")


def test_it_takes_a_real_step_and_does_not_tell_the_script_that_training_has_ended(smoke):
    class Uploads(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            raise AssertionError

    model, witness = Pairs(), Witness()
    before = model.head.weight.clone()
    given = parts(model, callbacks=[witness, Uploads()], args=arguments(dataloader_drop_last=True))
    assert smoke(lambda settings: given, {"batch_size": 16}) == RUNS
    assert witness.steps == 1 and not torch.equal(before, model.head.weight)


def test_a_fault_of_every_row_blames_none(smoke):
    class Buggy(OwnLoss):
        def loss_of(self, model, inputs, logits):
            return inputs["lables"]

    cause = smoke(lambda settings: parts(trainer_class=Buggy)).cause
    assert cause.startswith("the first step fails: KeyError: 'lables' (test_smoke.py:")


def test_a_model_that_cannot_be_saved_fails(smoke):
    class Tokenizer:
        def save_pretrained(self, folder):
            raise TypeError("Object of type set is not JSON serializable")

    cause = smoke(lambda settings: parts(processing_class=Tokenizer())).cause
    assert cause.startswith("saving the model fails: TypeError: Object of type set")


def test_a_metric_that_the_evaluation_does_not_give_is_named(smoke):
    cause = smoke(lambda settings: parts(), metric="acuracy").cause
    assert cause == "metric.name: the evaluation gave no acuracy. Did you mean accuracy?"


def test_a_script_that_counts_on_whole_batches_and_the_whole_validation_set_runs(smoke):
    class Whole(OwnLoss):
        def training_step(self, model, inputs, num_items_in_batch=None):
            assert self.args.per_device_train_batch_size == 16
            return super().training_step(model, inputs, num_items_in_batch)

    def against_references(prediction):
        assert len(prediction.predictions) == 9
        return accuracy(prediction)

    assert smoke(lambda settings: parts(trainer_class=Whole), {"batch_size": 16}) == RUNS
    assert smoke(lambda settings: parts(compute_metrics=against_references)) == RUNS


def test_a_metric_that_needs_every_class_blames_no_row(smoke):
    def needs_every_class(prediction):
        assert set(prediction.label_ids) == {0, 1, 2}
        return accuracy(prediction)

    # The ordinary rows have every class by chance, and the extreme ones push one out.
    rows = [{"x1": [1, 2], "x2": [1, 2], "labels": label} for label in (0, 2, 0, 0, 2, 2, 1, 0, 0, 0)]
    given = {"eval_dataset": datasets.Dataset.from_list(rows), "compute_metrics": needs_every_class}
    assert smoke(lambda settings: parts(**given)) == RUNS


def test_lack_of_memory_and_divergence_are_no_failures(smoke):
    def refuses_nan(prediction):
        raise ValueError("Input contains NaN")

    assert smoke(lambda settings: parts(Pairs(max_rows=2)), memory={"min_batch_size": 8}) == RUNS
    assert smoke(lambda settings: parts(Pairs(max_rows=0))).outcome == "collapsed"
    assert smoke(lambda settings: parts(Pairs(max_rows=2, norm=nn.BatchNorm1d))).outcome == "collapsed"
    training = {"learning_rate": float("inf"), "optim": "sgd"}
    assert smoke(lambda settings: parts(compute_metrics=refuses_nan), training).outcome == "diverged"


def test_several_workers_need_a_loss_that_splits(smoke):
    ended = smoke(lambda settings: parts(Pairs(norm=nn.BatchNorm1d)), workers=2)
    assert ended.cause.startswith("resources.workers: Several workers split every batch")


def test_a_split_that_drop_last_leaves_without_a_batch_fails(smoke, classifier):
    training = {"dataloader_drop_last": True, "batch_size": 32, "max_steps": 2}
    assert "no step was taken" in smoke(lambda _: parts(), training).cause
    ended = smoke_test(classifier("training.dataloader_drop_last=true"), [].append)
    assert "drops all 21 rows of the validation split, which do not fill a batch of 64" in ended.cause

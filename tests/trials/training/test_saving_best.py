"""A thread writes the best model while training goes on. Here each write waits until steps have followed."""

import errno
import threading
from dataclasses import replace

import pytest
import torch
from transformers import TrainerCallback

from tests.trials.training.support import SGD, Pairs, make_spec, parts, run
from trials.records import Caveat, Ended, Evaluated, Progress, Saving
from trials.training import jobs
from trials.training.callbacks import best_model
from trials.training.saving import host_copy

STEPS_AN_EPOCH = 3


class SlowDisk(TrainerCallback):
    """Lets a thread's write begin two steps after its evaluation, and notes the steps at which each did."""

    def __init__(self):
        self.steps, self.writes, self.error = 0, [], None
        self._may_write = threading.Event()

    def on_step_end(self, args, state, control, **kwargs):
        self.steps = state.global_step
        if self.steps % STEPS_AN_EPOCH == 2 and self.steps > STEPS_AN_EPOCH:
            self._may_write.set()

    def before_write(self):
        if threading.current_thread() is not threading.main_thread():
            assert self._may_write.wait(60), "training has waited for the write"
            self._may_write.clear()
            self.writes.append(self.steps)
            if self.error is not None:
                raise self.error


@pytest.fixture
def disk(monkeypatch):
    disk, save_weights, build_trainer = SlowDisk(), best_model.save_weights, jobs.build_trainer

    def build(*args, **kwargs):
        trainer = build_trainer(*args, **kwargs)
        trainer.add_callback(disk)
        return trainer

    monkeypatch.setattr(jobs, "build_trainer", build)
    monkeypatch.setattr(
        best_model, "save_weights", lambda *a, **k: disk.before_write() or save_weights(*a, **k)
    )
    return disk


@pytest.fixture(params=["script", "built-in"])
def spec(request, new_folder, classifier):
    """Two epochs. The first has the best score, since the goal is the highest loss."""
    if request.param == "script":
        rows = parts()["train_dataset"]
        spec = make_spec(new_folder(), lambda _: parts(eval_dataset=rows, test_dataset=rows), SGD)
    else:
        spec = classifier("training.eval_strategy=epoch")
    return replace(spec, goal="maximize")


def kinds(records):
    return [
        (type(each), getattr(each, "optimizer_steps", None))
        for each in records
        if getattr(each, "metrics", 1)
    ]


def saved_files(spec):
    """The tokenizer's file differs in the one trial that has tokenized the data, so only its name counts."""
    return {
        path.name: path.name == "tokenizer.json" or path.read_bytes() for path in spec.model_dir.iterdir()
    }


def saved_loss(spec):
    """Returns the loss of the saved model, once the winner's check has passed it."""
    records = []
    assert jobs.test(spec, records.append) == Ended("completed")
    [tested] = records
    return tested.metrics["loss"]


def test_the_saved_model_is_the_one_that_was_scored_and_the_records_keep_their_order(spec, disk, monkeypatch):
    ran = run(spec)
    assert len(disk.writes) == 1
    assert ran.scores[0] > ran.scores[1] + 1e-4
    assert saved_loss(spec) == pytest.approx(ran.scores[0], abs=1e-6)
    files = saved_files(spec)

    spec.storage.discard(spec.model_dir)
    monkeypatch.setattr(host_copy, "free_ram", lambda: 1000)
    with_little_memory = run(spec)
    assert len(disk.writes) == 1
    assert kinds(with_little_memory.records) == kinds(ran.records)
    assert saved_files(spec) == files


@pytest.mark.parametrize("spec", ["script"], indirect=True)
def test_a_pruned_trial_has_stored_its_model_and_reports_nothing_after_its_score(spec, disk):
    records = []

    def send(record):
        records.append(record)
        if isinstance(record, Evaluated):
            assert best_model.read_score_file(spec)["score"] == record.best
            raise SystemExit

    with pytest.raises(SystemExit):
        jobs.train(spec, send)
    assert disk.steps > STEPS_AN_EPOCH
    assert kinds(records)[-2:] == [(Progress, STEPS_AN_EPOCH), (Evaluated, None)]
    assert saved_loss(spec) == pytest.approx(records[-1].score, abs=1e-6)


@pytest.mark.parametrize("spec", ["script"], indirect=True)
def test_a_checkpoint_waits_for_the_write_because_a_resume_would_not_repeat_it(spec, disk):
    stopped = run(spec, stop_at=5)
    assert [type(each) for each in stopped.records if isinstance(each, Evaluated | Saving)] == [
        Evaluated,
        Saving,
    ]
    assert [each.best for each in run(spec).of(Evaluated)] == stopped.scores
    assert saved_loss(spec) == pytest.approx(stopped.scores[0], abs=1e-6)


@pytest.mark.parametrize("spec", ["script"], indirect=True)
def test_a_failed_write_is_a_fault_of_the_storage_and_its_score_is_not_reported(spec, disk):
    disk.error = OSError(errno.EIO, "Input/output error")
    ran = run(spec, expect="failed")
    assert (ran.ended.fault, ran.scores) == ("storage", [])
    assert not list(spec.model_dir.parent.glob("model*"))


def test_a_copy_keeps_ties_and_is_refused_if_it_would_follow_the_model():
    class WithExtraState(Pairs):
        def get_extra_state(self):
            return self.counts

    model = Pairs()
    copy = host_copy.host_copy_of(model)
    assert copy.left is copy.right
    assert copy.head.weight.data_ptr() != model.head.weight.data_ptr()
    model = WithExtraState()
    model.counts = torch.zeros(3)
    assert host_copy.host_copy_of(model) is None


def test_a_model_whose_score_was_never_reported_gets_a_caveat(classifier):
    trained, records = run(classifier()), []
    best = trained.of(Evaluated)[-1].best
    for on_record in (best, best + 0.1):
        records.clear()
        jobs.test(replace(trained.spec, score=on_record), records.append)
        assert any(isinstance(each, Caveat) for each in records) == (on_record != best)

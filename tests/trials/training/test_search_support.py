"""What the worker does for rungs inside an epoch, population-based training, the memory cache and `plan`."""

from dataclasses import replace

import pytest
from transformers import EarlyStoppingCallback

from tests.trials.training.support import ROWS, Pairs, gap, make_spec, parts, run
from trials.records import Evaluated, Measured, Timed
from trials.spec import MemoryHint, Settings
from trials.training import jobs


def build(settings):
    return parts(Pairs(dropout=0.1, max_rows=settings.get("max_rows", 99)))


@pytest.mark.parametrize("batch_size", [2, 3, 5])
def test_every_batch_size_is_compared_at_the_same_points(tmp_path, batch_size):
    fields = {"evaluate_every_epoch": True, "evaluate_at_epochs": (0.25, 0.5, 1.5)}
    trial = run(make_spec(tmp_path, build, {"batch_size": batch_size}, **fields))
    assert [each.compare_at for each in trial.of(Evaluated)] == [6, 11, ROWS, 33, 2 * ROWS]


def test_an_evaluation_inside_an_epoch_changes_no_training(tmp_path):
    def patient(settings):
        flat = {"compute_metrics": lambda _: {"flat": 1}, "callbacks": [EarlyStoppingCallback(2)]}
        return build(settings) | flat

    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    training = plateau | {"num_train_epochs": 9, "eval_strategy": "epoch"}
    fields = {"metric": "flat", "goal": "maximize", "evaluate_every_epoch": True}
    plain, added = (
        run(make_spec(tmp_path / str(len(points)), patient, training, evaluate_at_epochs=points, **fields))
        for points in ((), (0.5,))
    )
    assert (plain.last.examples_seen, added.last.examples_seen) == (3 * ROWS, 3 * ROWS)
    assert (len(added.scores), gap(plain, added)) == (4, 0)


def test_pausing_after_each_epoch_changes_nothing(tmp_path):
    spec = make_spec(tmp_path / "paused", build, {"num_train_epochs": 3}, evaluate_every_epoch=True)
    rounds = [run(replace(spec, pause_at_epoch=epoch), expect="interrupted") for epoch in (1, 2)]
    last, whole = run(replace(spec, pause_at_epoch=3)), run(replace(spec, directory=str(tmp_path / "whole")))
    assert [score for each in (*rounds, last) for score in each.scores] == whole.scores
    assert gap(last, whole) == 0


def test_a_mutation_reaches_the_live_optimizer_and_its_schedule(tmp_path):
    before = {"learning_rate": 0.06, "weight_decay": 0.0, "adam_beta1": 0.9, "logging_steps": 1}
    spec = make_spec(tmp_path, build, before)
    assert run(replace(spec, pause_at_epoch=1), expect="interrupted").series(
        "learning_rate"
    ) == pytest.approx([0.06, 0.05, 0.04])
    after = before | {"learning_rate": 0.6, "weight_decay": 0.2, "adam_beta1": 0.5}
    mutated = run(replace(spec, settings=Settings({**spec.settings, "training": after}), is_mutated=True))
    assert mutated.series("learning_rate") == pytest.approx([0.3, 0.2, 0.1])
    optimizer = mutated.witness.optimizer
    assert [(group["weight_decay"], group["betas"][0]) for group in optimizer.param_groups] == [
        (0.2, 0.5),
        (0, 0.5),
    ]
    assert {int(state["step"]) for state in optimizer.state.values()} == {6}


def test_a_trial_that_is_told_what_fits_meets_no_oom_and_ends_the_same(tmp_path):
    spec = make_spec(tmp_path / "first", build, own={"max_rows": 3})
    first = run(spec)
    measured = first.of(Measured)[-1]
    memory = replace(spec.memory, known={measured.device: MemoryHint(measured.findings, True)})
    later = run(replace(spec, directory=str(tmp_path / "later"), memory=memory))
    assert (first.last.oom_count > 0, later.last.oom_count, gap(first, later)) == (True, 0, 0)


def test_a_dry_run_takes_a_few_steps_and_saves_nothing(tmp_path):
    spec, records = make_spec(tmp_path, build, {"num_train_epochs": 100}), []
    assert jobs.train(spec, records.append, is_dry_run=True).outcome == "completed"
    [timed] = (each for each in records if isinstance(each, Timed))
    assert timed.seconds * timed.examples_per_second == pytest.approx(100 * ROWS)
    assert records[-1].optimizer_steps == 13 and not spec.model_dir.exists()

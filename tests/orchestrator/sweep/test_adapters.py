"""Plays sweeps of adapters through the controller."""

import math
from types import SimpleNamespace

import pytest

from orchestrator.sweep import controller
from tests.orchestrator.support import EPOCH, Play, configured, progress, training
from trials import records
from trials.errors import InputError
from trials.records import Ended, Evaluated, Rejected, Stored

DONE = Ended("completed")


def sweep(folder, parameters=None, lora=True, **config):
    (folder / "rows.csv").touch()
    model = {"name": "org/model", "lora": {} if lora else None} | config.pop("model", {})
    config = {"task": "text-classification", "metric": "accuracy", "data": {"files": "rows.csv"}} | config
    return configured(folder, parameters or {"training.seed": [1, 2, 3, 4]}, model=model, **config)


def after_training(play, outcomes=None):
    """Trial n scores n. Returns the later jobs, each of which succeeds unless `outcomes` has its records."""
    jobs = []
    while attempt := play.controller.next_attempt():
        if attempt.job == "train":
            sent = training([int(attempt.trial.id)])
        else:
            jobs.append(f"{attempt.job} {int(attempt.trial.id)}")
            assert play.controller.next_attempt() is None
            sent = (outcomes or {}).get(
                jobs[-1], [records.Tested({}), DONE] if attempt.job == "test" else [DONE]
            )
        play.controller.on_records(attempt, sent)
    play.controller.close()
    return ", ".join(jobs)


def test_only_the_kept_adapters_are_merged_and_the_winner_before_its_check(tmp_path):
    play = Play(sweep(tmp_path, keep_models=2, search={"max_trials": 3, "method": "grid"}))
    assert after_training(play) == "merge 3, test 3, merge 2"
    assert after_training(play.resumed(sweep(tmp_path, keep_models=2))) == "merge 4, test 4"


def test_a_model_that_was_trained_whole_is_not_merged(tmp_path):
    assert after_training(Play(sweep(tmp_path, {"model.lora": [{}, None]}))) == "test 2, merge 1"


@pytest.mark.parametrize(("job", "before"), [("merge 4", "merge 4"), ("test 4", "merge 4, test 4")])
def test_after_a_rejection_the_next_is_merged_and_checked(tmp_path, job, before):
    play = Play(sweep(tmp_path, keep_models=2))
    assert after_training(play, {job: [Rejected("bad"), DONE]}).startswith(f"{before}, merge 3, test 3")
    assert (play.state.status, play.state.winner().id) == ("completed", "003")


@pytest.mark.parametrize(("fault", "tries"), [(None, 1), ("memory", 2)])
def test_a_winner_that_cannot_be_merged_leaves_the_sweep_to_be_resumed(tmp_path, fault, tries):
    play = Play(sweep(tmp_path, keep_models=1, recovery={"max_restarts": 1}))
    play.folder.model("004").mkdir(parents=True)
    assert after_training(play, {"merge 4": [Ended("failed", "no", fault)]}) == ", ".join(["merge 4"] * tries)
    assert (play.state.status, play.state.reason) == ("interrupted", "trial 004 could not be merged: no")
    assert play.folder.model("004").exists()
    play = play.resumed()
    assert after_training(play) == "merge 4, test 4" and play.state.status == "completed"


def test_another_kept_trial_that_cannot_be_merged_does_not_cost_the_winner(tmp_path):
    play = Play(sweep(tmp_path))
    after_training(play, {"merge 3": [Ended("failed", "no")], "merge 2": [Rejected("bad"), DONE]})
    assert (play.state.status, play.state.winner().id) == ("completed", "004")
    assert play.state.trials["003"].caveats == ["it could not be merged, so only its adapter is kept: no"]


def test_quantization_is_swept_but_refused_wherever_it_meets_no_adapter(tmp_path):
    swept, fixed = {"model.quantization": [None, "4bit"]}, {"quantization": "4bit"}
    assert sweep(tmp_path, swept).config.parameters["model.quantization"].values[1] == "4bit"
    sweep(tmp_path, {"model.lora.rank": [2, 4]}, lora=False, model=fixed)
    for parameters, model in ((None, fixed), (swept, {}), ({"model.lora": [None, {}]}, fixed)):
        with pytest.raises(InputError, match=r"x.yaml:\d+: .*model.quantization: .*Set model.lora"):
            sweep(tmp_path, parameters, lora=False, model=model)


def evaluated(score, best, epoch, is_held=True):
    return [
        progress(epoch * EPOCH, eval_accuracy=score),
        Evaluated(score, epoch * EPOCH, False, best, EPOCH, is_held=is_held),
    ]


@pytest.fixture
def pruned(tmp_path):
    """The second trial has stored 0.1 and holds 0.2, where the scheduler has just stopped it."""
    play = Play(sweep(tmp_path, scheduler={"type": "asha", "grace_epochs": 2}))
    play.controller.on_records(play.controller.next_attempt(), training([0.9] * 3))
    attempt = play.controller.next_attempt()
    assert play.controller.on_records(attempt, [*evaluated(0.1, 0.1, 1), Stored()])
    assert not play.controller.should_save(attempt)
    assert play.controller.on_records(attempt, evaluated(0.2, 0.2, 2))
    assert play.controller.should_save(attempt) and play.controller.on_records(attempt, [])
    return play, attempt


@pytest.mark.parametrize(("record", "score"), [(Stored(), 0.2), (Ended("failed", "killed", "crash"), 0.1)])
def test_a_stop_waits_for_the_held_adapter_and_a_lost_one_takes_its_score_along(pruned, record, score):
    play, attempt = pruned
    assert not play.controller.on_records(attempt, [record])
    assert play.results()[1][1:] == play.resumed().results()[1][1:] == ("stopped_early", score)


def test_a_killed_driver_leaves_the_score_of_the_stored_adapter(pruned):
    assert pruned[0].resumed().results()[1][1:] == ("stopped_early", 0.1)


def test_a_trial_that_hangs_is_stopped_in_the_end(pruned, monkeypatch):
    play, attempt = pruned
    monkeypatch.setattr(controller, "time", SimpleNamespace(monotonic=lambda: math.inf))
    assert not play.controller.on_records(attempt, [])
    assert play.results()[1][1:] == ("stopped_early", 0.1)


def test_only_a_stored_score_reaches_the_target(tmp_path):
    play = Play(sweep(tmp_path, metric={"name": "accuracy", "target": 0.5}))
    for record in (Ended("failed", "killed", "crash"), Stored()):
        attempt = play.controller.next_attempt()
        assert (attempt.trial.id, attempt.job, attempt.trial.score) == ("001", "train", None)
        assert play.controller.on_records(attempt, evaluated(0.6, 0.6, 1))
        assert play.controller.should_save(attempt)
        assert not play.controller.on_records(attempt, [record])
    assert after_training(play) == "merge 1, test 1" and play.state.winner().score == 0.6

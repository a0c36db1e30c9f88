"""Budgets, warm starts, finalists and caveats."""

import pytest

from orchestrator.config.schema.sections import SchedulerConfig
from orchestrator.ledger.caveats import caveats
from orchestrator.ledger.summary import summarise
from orchestrator.report.final_summary import closing_lines
from orchestrator.schedulers import make_scheduler
from orchestrator.sweep import controller
from orchestrator.sweep.dry_run import trial_limit
from tests.orchestrator.support import Play, configured, training
from trials.records import Ended, Evaluated

RANGE = {"x": {"min": 0.0, "max": 1.0}}


def by_x(trial):
    return training([trial.params["x"]])


def outcomes(play):
    return [trial.outcome for trial in play.state.trials.values()]


def test_rungs_below_one_epoch_stop_a_trial_there(tmp_path):
    scheduler = {"type": "asha", "grace_epochs": 0.25, "reduction_factor": 2}
    assert make_scheduler(SchedulerConfig(**scheduler)).evaluation_epochs()[:4] == [0.25, 0.5, 1, 2]
    median = make_scheduler(SchedulerConfig(type="median", grace_epochs=0.25))
    assert median.evaluation_epochs() == [0.25, 0.5, 0.75]

    def records_of(trial):
        x = trial.params["x"]
        return [*(Evaluated(x, seen, seen == 101, x, 101) for seen in (26, 51, 101)), Ended("completed")]

    play = Play(configured(tmp_path, {"x": [0.5, 0.1]}, scheduler=scheduler)).run(records_of)
    assert "after 26 examples" in play.state.trials["002"].reason


def test_the_sweep_ends_when_a_trial_reaches_the_target(tmp_path):
    metric = {"name": "quality", "goal": "maximize", "target": 0.7}
    loaded = configured(tmp_path, {"x": [0.1, 0.4, 0.9]}, metric=metric)
    play = Play(loaded).run(lambda trial: training([trial.params["x"] * epoch for epoch in (1, 2, 3)]))
    assert (play.state.status, outcomes(play)) == ("completed", ["completed", "stopped_early"])
    assert play.state.reason == "trial 002 reached the target of 0.7"
    assert (play.state.winner().score, play.launched[-1]) == (0.8, ("002", "test"))


def test_when_time_is_up_the_running_trial_stops_and_can_still_win(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(controller.time, "monotonic", lambda: now[0])

    def records_of(trial):
        for record in training([trial.params["x"]] * 4):
            now[0] += 10
            yield record

    play = Play(configured(tmp_path, {"x": [0.1, 0.4, 0.9]}, search={"max_minutes": 2.5})).run(records_of)
    assert (outcomes(play), play.state.winner().id) == (["completed", "stopped_early"], "002")
    assert play.state.reason == "the sweep's 2.5 minutes are up"


def test_a_warm_start_begins_with_the_earlier_best_that_still_lie_in_the_space(tmp_path):
    Play(configured(tmp_path, {"x": [0.2, 0.9, 0.5, 0.4], "gone": [1]})).run(by_x)
    loaded = configured(tmp_path, {"x": {"min": 0.0, "max": 0.6}}, search={"warm_start": 2, "max_trials": 4})
    play = Play(loaded).run(by_x, max_records=5).resumed().run(by_x)
    sampled = [trial.params["x"] for trial in play.state.trials.values()]
    assert sampled[:2] == [0.5, 0.4] and 0.2 not in sampled


def test_a_warm_start_takes_no_point_from_a_grid(tmp_path):
    Play(configured(tmp_path, {"x": [1, 2]})).run(by_x)
    play = Play(configured(tmp_path, {"x": [1.0, 2.0, 4.0]}, search={"warm_start": 1})).run(by_x)
    assert [repr(trial.params["x"]) for trial in play.state.trials.values()] == ["2.0", "1.0", "4.0"]


def test_a_plan_counts_no_more_trials_than_the_space_has(tmp_path):
    loaded = configured(tmp_path, {"x": {"min": 1, "max": 4}}, search={"finalists": 2})
    limit = trial_limit(loaded.config.search, loaded.config.parameters)
    assert limit == len(Play(loaded).run(by_x).results()) == 4 + 2 * 2


def noisy(spread):
    def records_of(trial):
        luck = {"a": [0.9, 0.6, 0.6], "b": [0.8, 0.8, 0.8], "c": [0.1] * 3}[trial.params["x"]]
        return (
            training([luck[trial.params.get("training.seed", 42) - 42]] * 2)
            if spread
            else training([luck[0]])
        )

    return records_of


def test_finalists_are_rerun_with_other_seeds_and_ranked_by_their_mean(tmp_path):
    loaded = configured(tmp_path, {"x": ["c", "b", "a"]}, search={"finalists": 2}, scheduler="asha")
    play = Play(loaded).run(noisy(True), max_records=27).resumed().run(noisy(True))
    summary = summarise(play.state, play.folder)
    assert [(each["repeat_of"], each["params"].get("training.seed")) for each in summary["trials"][3:]] == [
        *(("003", seed) for seed in (43, 44)),
        *(("002", seed) for seed in (43, 44)),
    ]
    assert outcomes(play) == ["completed"] * 7
    assert [each["rank"] for each in summary["trials"]] == [3, 1, 2, None, None, None, None]
    assert (summary["best"]["trial_id"], summary["best"]["mean_score"]) == ("002", pytest.approx(0.8))
    assert (
        "Note:    the lead of 0.1 over trial 003 is within the noise between seeds (0.28)"
        in closing_lines(summary)
    )


def test_a_trial_that_was_stopped_is_no_finalist(tmp_path):
    loaded = configured(tmp_path, {"x": [0.9, 0.5, 0.95]}, search={"finalists": 3}, scheduler="asha")
    play = Play(loaded).run(lambda trial: training([trial.params["x"]] * 4))
    assert outcomes(play)[:3] == ["completed", "stopped_early", "completed"]
    assert [(each.id, len(each.repeats)) for each in play.state.ranking()] == [
        ("003", 2),
        ("001", 2),
        ("002", 0),
    ]


def test_a_lead_that_holds_over_seeds_gets_no_caveat(tmp_path):
    play = Play(configured(tmp_path, {"x": ["a", "b"]}, search={"finalists": 2})).run(noisy(False))
    assert (play.state.winner().id, caveats(play.state)) == ("001", [])


@pytest.mark.parametrize(("second", "is_noise"), [(0.89, True), (0.85, False)])
def test_a_lead_in_accuracy_is_held_against_the_number_of_rows(tmp_path, second, is_noise):
    metric = {"name": "accuracy", "goal": "maximize"}
    play = Play(configured(tmp_path, {"x": [0.9, second]}, metric=metric)).run(by_x)
    assert any("noise of 400 validation rows" in each for each in caveats(play.state)) == is_noise


@pytest.mark.parametrize(
    ("space", "best", "edge"),
    [
        ([1, 2, 3], 3, "upper"),
        ([1, 2, 3], 2, None),
        ([0, 1, 2], 0, None),
        ({"min": 1e-5, "max": 1e-1, "log": True}, 1e-5, "lower"),
        ({"min": 1e-5, "max": 1e-1, "log": True}, 1e-3, None),
        ({"min": 16, "max": 100, "step": 32}, 80, "upper"),
    ],
)
def test_a_winner_on_the_edge_of_its_range_is_pointed_out(tmp_path, space, best, edge):
    play = Play(configured(tmp_path, {"x": space}, search={"max_trials": 3})).run(lambda trial: training([1]))
    play.state.winner().params = {"x": best}
    assert [each.split()[6] for each in caveats(play.state)] == ([edge] if edge else [])


def test_a_finalist_that_diverges_with_other_seeds_loses_and_is_named(tmp_path):
    def records_of(trial):
        is_unlucky = trial.params["x"] == 0.9 and trial.params.get("training.seed") == 43
        return [Ended("diverged", "nan")] if is_unlucky else by_x(trial)

    play = Play(configured(tmp_path, {"x": [0.9, 0.8]}, search={"finalists": 2})).run(records_of)
    assert (play.state.winner().id, caveats(play.state)) == (
        "002",
        ["trial 001 diverged with 1 of its 3 seeds"],
    )


def test_the_budget_waits_for_the_score_of_weights_that_are_being_saved(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(controller.time, "monotonic", lambda: now[0])

    def records_of(trial):
        for at, record in enumerate(training([0.5, 0.9, 0.95])):
            now[0] = 999 * (at >= 3)
            yield record

    play = Play(configured(tmp_path, {"x": [1]}, search={"max_minutes": 1})).run(records_of)
    assert play.results() == [({"x": 1}, "stopped_early", 0.9)]

import statistics

import pytest

from tests.orchestrator.support import Play, collapse, configured, training

RANGES = {"x": {"min": 0.0, "max": 1.0}, "training.learning_rate": {"min": 1e-5, "max": 1e-1, "log": True}}


def swept(folder, parameters, records_of=lambda trial: training([0.5]), **search):
    loaded = configured(folder, parameters, search=search, scheduler="none")
    return list(Play(loaded).run(records_of).state.trials.values())


def test_a_grid_runs_every_point_once_in_order(tmp_path):
    trials = swept(tmp_path, {"a": [1, 2], "b": ["x", [1, 2], {"k": 1}]})
    assert [tuple(each.params.values()) for each in trials] == [
        (a, b) for a in (1, 2) for b in ("x", [1, 2], {"k": 1})
    ]


@pytest.mark.parametrize("method", ["random", "tpe"])
def test_draws_obey_the_bounds_and_the_seed(tmp_path, method):
    space = RANGES | {"layers": {"min": 1, "max": 4}, "flag": [True, 1, "1"]}
    first, again, other = (
        [each.params for each in swept(tmp_path, space, method=method, max_trials=30, seed=seed)]
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert all(1e-5 <= each["training.learning_rate"] <= 1e-1 for each in first)
    assert statistics.median(each["training.learning_rate"] for each in first) < 0.02
    assert {repr(each["layers"]) for each in first} == {"1", "2", "3", "4"}
    assert {repr(each["flag"]) for each in first} == {"True", "1", "'1'"}


@pytest.mark.parametrize("method", ["random", "tpe"])
def test_a_small_space_ends_early_and_repeats_no_setting(tmp_path, method):
    trials = swept(tmp_path, {"a": [1, 2, 3], "b": {"min": 1, "max": 4}}, method=method, max_trials=50)
    assert len({tuple(each.params.values()) for each in trials}) == len(trials) == 12


def test_tpe_draws_nearer_to_the_best_place_than_random_search(tmp_path):
    def records_of(trial):
        return training([-abs(trial.params["x"] - 0.7)])

    def typical_miss(method):
        sweeps = (
            swept(tmp_path, RANGES, records_of, method=method, max_trials=30, seed=seed) for seed in range(3)
        )
        return statistics.median(-each.score for trials in sweeps for each in trials[15:])

    assert typical_miss("tpe") < 0.7 * typical_miss("random")


def test_tpe_is_told_of_collapses_and_keeps_away(tmp_path):
    def records_of(trial):
        return collapse() if trial.params["x"] > 0.5 else training([-abs(trial.params["x"] - 0.3)])

    later = [
        each
        for seed in range(3)
        for each in swept(tmp_path, RANGES, records_of, max_trials=40, seed=seed)[10:]
    ]
    assert sum(each.outcome == "collapsed" for each in later) / len(later) < 0.25

import statistics

import pytest

from orchestrator.search.samplers import gp, tpe
from tests.orchestrator.support import Play, collapse, configured, training
from trials.records import Ended

RANGES = {"x": {"min": 0.0, "max": 1.0}, "training.learning_rate": {"min": 1e-5, "max": 1e-1, "log": True}}


def swept(folder, parameters, records_of=lambda trial: training([0.5]), **search):
    loaded = configured(folder, parameters, search=search, scheduler="none")
    return list(Play(loaded).run(records_of).state.trials.values())


def test_a_grid_runs_every_point_once_in_order(tmp_path):
    trials = swept(tmp_path, {"a": [1, 2], "b": ["x", [1, 2], {"k": 1}]})
    assert [tuple(each.params.values()) for each in trials] == [
        (a, b) for a in (1, 2) for b in ("x", [1, 2], {"k": 1})
    ]


@pytest.mark.parametrize("method", ["random", "tpe", "gp"])
def test_samples_obey_the_bounds_and_the_seed(tmp_path, method):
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


def test_tpe_samples_nearer_to_the_best_place_than_random_search(tmp_path):
    def records_of(trial):
        return training([-abs(trial.params["x"] - 0.7)])

    def typical_miss(method):
        sweeps = (
            swept(tmp_path, RANGES, records_of, method=method, max_trials=30, seed=seed) for seed in range(3)
        )
        return statistics.median(-each.score for trials in sweeps for each in trials[15:])

    assert typical_miss("tpe") < 0.7 * typical_miss("random")


def test_gp_finds_the_best_place_in_a_few_trials_even_beside_a_huge_loss(tmp_path):
    def records_of(trial):
        x = trial.params["x"]
        return training([-1e30 if x < 0.25 else -abs(x - 0.7)])

    def typical_miss(method):
        sweeps = (
            swept(tmp_path, RANGES, records_of, method=method, max_trials=12, seed=seed) for seed in range(3)
        )
        return statistics.median(-each.score for trials in sweeps for each in trials[6:])

    assert typical_miss("gp") < 0.5 * typical_miss("random")


def test_gp_spreads_the_trials_that_start_before_any_score(tmp_path):
    controller = Play(configured(tmp_path, RANGES)).controller
    assert sorted(int(8 * controller.next_attempt().trial.params["x"]) for _ in range(8)) == list(range(8))


def test_gp_goes_on_spreading_while_all_scores_are_equal(tmp_path):
    trials = swept(tmp_path, RANGES, lambda trial: training([0.0]), method="gp", max_trials=8)
    assert sorted(int(8 * each.params["x"]) for each in trials) == list(range(8))


def test_gp_learns_from_trials_that_are_still_running(tmp_path):
    metric = {"name": "loss", "goal": "minimize"}
    loaded = configured(tmp_path, {"x": RANGES["x"]}, scheduler="none", metric=metric)
    controller = Play(loaded).controller
    for attempt in [controller.next_attempt() for _ in range(8)]:
        controller.on_records(attempt, training([abs(attempt.trial.params["x"] - 0.3), 0])[:3])
    assert controller.next_attempt().trial.params["x"] == pytest.approx(0.3, abs=0.1)


def test_gp_searches_a_branch_that_lacks_a_key(tmp_path):
    space = {"kind": ["a", "b"], "x": RANGES["x"], "y": RANGES["x"] | {"when": {"kind": "b"}}}

    def records_of(trial):
        return training([-abs(trial.params["x"] - 0.7) - ("y" in trial.params)])

    assert max(each.score for each in swept(tmp_path, space, records_of, method="gp", max_trials=14)) > -0.03


def test_scores_from_before_a_shrink_teach_nothing(tmp_path):
    def third_sample(*given_up):
        controller = Play(configured(tmp_path, {"x": RANGES["x"]}, scheduler="none")).controller
        for score in (0.1, 0.2):
            controller.on_records(controller.next_attempt(), training([score]))
        attempt = controller.next_attempt()
        controller.on_records(attempt, [*given_up, *training([], batch_size=5)[:1]])
        return controller.next_attempt().trial.params

    assert third_sample(*training([-9, -9])[:3]) == third_sample()


def test_gp_takes_ranges_with_too_many_values_to_list(tmp_path):
    space = {"a": {"min": 0, "max": 10**12}, "b": {"min": 0.5, "max": 10**9, "step": 0.25}}
    trials = swept(tmp_path, space, lambda trial: training([trial.params["a"]]), method="gp", max_trials=6)
    assert all(type(each.params["a"]) is int and each.params["b"] % 0.25 == 0 for each in trials)
    assert 0.9 * 10**12 < max(each.score for each in trials) <= 10**12


def test_a_long_search_goes_on_with_tpe_and_remembers_its_best(tmp_path, monkeypatch):
    monkeypatch.setattr(gp, "MAX_GP_TRIALS", 4)
    for name, value in {"BEST_KEPT": 3, "LATEST_KEPT": 12, "MAX_REMEMBERED": 20}.items():
        monkeypatch.setattr(tpe, name, value)
    studies, sample = [], tpe.TpeSampler.sample
    monkeypatch.setattr(
        tpe.TpeSampler, "sample", lambda self, *rest: studies.append(self.study) or sample(self, *rest)
    )
    play = Play(configured(tmp_path, RANGES, search={"max_trials": 60}, scheduler="none"))
    slow = play.controller.next_attempt()  # it outlives several histories

    def records_of(trial):
        if trial.id == "055":
            play.controller.on_records(slow, training([0.5]))
        return collapse() if int(trial.id) % 5 == 1 else training([1 / int(trial.id)])

    play.run(records_of)
    known = [each for each in studies[-1].trials if each.state.name != "FAIL"]
    assert (len(studies), len(known) <= 20) == (56, True)
    assert sorted(each.value for each in known if each.value)[-3:] == [1 / 3, 0.5, 0.5]
    assert all(each.constraints == {"trains": each.value is None} for each in known)


def test_gp_keeps_away_from_where_trials_collapse_or_fail(tmp_path):
    def records_of(trial):
        x = trial.params["x"]
        ended = collapse() if x > 0.75 else [Ended("failed", f"no good at {x}")]
        return ended if x > 0.5 else training([-abs(x - 0.3)])

    sweeps = (swept(tmp_path, RANGES, records_of, method="gp", max_trials=15, seed=seed) for seed in range(3))
    assert statistics.mean(each.score is None for trials in sweeps for each in trials[5:]) < 0.25


def test_tpe_is_told_of_collapses_and_keeps_away(tmp_path):
    def records_of(trial):
        return collapse() if trial.params["x"] > 0.5 else training([-abs(trial.params["x"] - 0.3)])

    later = [
        each
        for seed in range(3)
        for each in swept(tmp_path, RANGES, records_of, method="tpe", max_trials=40, seed=seed)[10:]
    ]
    assert sum(each.outcome == "collapsed" for each in later) / len(later) < 0.25

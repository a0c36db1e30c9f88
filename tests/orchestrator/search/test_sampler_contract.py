"""Every registered sampler, and Optuna's by their import paths, must pass these."""

import random

import pytest

from orchestrator.config.schema.registries import SAMPLERS
from orchestrator.config.schema.search_space import fits_in
from tests.orchestrator.support import Play, collapse, configured, training
from trials.records import Ended

IMPORTED = [f"optuna.samplers:{name}Sampler" for name in ("QMC", "CmaEs", "TPE", "NSGAII", "BruteForce")]
SPACE = {
    "x": {"min": 0.0, "max": 1.0, "step": 0.02},
    "layers": {"min": 1, "max": 4, "step": 1},
    "shape": ["wide", [1, 2], {"k": 1}, True],
}

pytestmark = [
    pytest.mark.parametrize("method", [*SAMPLERS, *IMPORTED]),
    pytest.mark.filterwarnings("ignore:Constraints have been set"),
]


def landscape(trial):
    x = trial.params["x"]
    if x > 0.7:
        return collapse() if x > 0.85 else [Ended("failed", f"no good for {trial.id}")]
    return training([-abs(x - 0.3) / epoch for epoch in (1, 2, 3)])


def searching(folder, method, space=SPACE, **search):
    return configured(folder, space, search={"method": method, **search}, scheduler="asha")


def test_its_values_lie_in_the_space_and_a_kill_at_any_point_changes_none(tmp_path, method):
    loaded = searching(tmp_path, method, max_trials=12)
    whole = Play(loaded).run(landscape).results()
    assert len(whole) == 12
    assert all(fits_in(loaded.config.parameters, params) for params, *_ in whole)
    rng, play = random.Random(0), Play(loaded)
    while play.run(landscape, max_records=rng.randint(10, 30)).state.status == "running":
        play = play.resumed()
    assert play.results() == whole


def test_trials_that_run_at_once_get_different_values(tmp_path, method):
    controller = Play(searching(tmp_path, method)).controller
    assert len({repr(controller.next_attempt().trial.params) for _ in range(6)}) == 6


def test_a_small_space_ends_early_and_repeats_no_setting(tmp_path, method):
    space = {"a": [1, 2, 3], "b": {"min": 1, "max": 4, "step": 1}}
    results = Play(searching(tmp_path, method, space, max_trials=50)).run(lambda _: training([0.5])).results()
    assert len({tuple(params.values()) for params, *_ in results}) == len(results) == 12


def test_a_conditional_key_is_sampled_only_where_it_applies(tmp_path, method):
    space = {"kind": ["a", "b"], "x": {"min": 0.1, "max": 0.9, "step": 0.2, "when": {"kind": "a"}}}
    play = Play(searching(tmp_path, method, space)).run(lambda _: training([1]))
    sampled = sorted(tuple(trial.params.values()) for trial in play.state.trials.values())
    assert sampled == [*(("a", x) for x in (0.1, 0.3, 0.5, 0.7, 0.9)), ("b",)]
    assert play.state.reason == (None if method == "grid" else "every setting in the space has been tried")


def test_it_goes_on_from_a_warm_start(tmp_path, method):
    earlier = Play(searching(tmp_path, "random", max_trials=4, seed=5)).run(landscape).state.winner()
    play = Play(searching(tmp_path, method, max_trials=4, warm_start=1))
    results = play.run(landscape, max_records=10).resumed().run(landscape).results()
    assert (results[0][0], len({repr(params) for params, *_ in results})) == (earlier.params, 4)

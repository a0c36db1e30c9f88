import statistics

import pytest

from tests.orchestrator.support import Play, configured, training
from trials.errors import InputError

SPACE = {"x": {"min": 0.0, "max": 1.0}, "y": {"min": 0.0, "max": 1.0}}
OWN = """
import numpy
import optuna

class Ladder(optuna.samplers.RandomSampler):
    def __init__(self, step, fail_at=None):
        super().__init__()
        self.step, self.fail_at, self.calls = step, fail_at, 0

    def sample_independent(self, study, trial, name, distribution):
        self.calls += 1
        if self.calls == self.fail_at:
            raise ValueError("out of ideas")
        return self.calls * self.step

class Forwarding(optuna.samplers.RandomSampler):
    def __init__(self, **options):
        super().__init__(**options)

class SinglePrecision(optuna.samplers.RandomSampler):
    def sample_independent(self, study, trial, name, distribution):
        return numpy.float32(distribution.high)
"""


def bowl(trial):
    return training([abs(trial.params["x"] - 0.8) + abs(trial.params["y"] - 0.2)])


def searching(folder, method, space=SPACE, **search):
    (folder / "my_samplers.py").write_text(OWN)
    return configured(folder, space, search={"method": method, **search}, scheduler="none", metric="loss")


def sampled(play):
    return [params["x"] for params, *_ in play.results()]


@pytest.mark.filterwarnings("ignore:Constraints have been set")
def test_cma_es_learns_from_the_scores_and_takes_its_arguments_across_a_resume(tmp_path):
    loaded = searching(tmp_path, "optuna.samplers:CmaEsSampler", max_trials=60, method_kwargs={"popsize": 5})
    play = Play(loaded).run(bowl, max_records=130).resumed().run(bowl)
    assert play.results() == Play(loaded).run(bowl).results()
    scores = [score for *_, score in play.results()]
    assert statistics.median(scores[-10:]) < 0.25 * statistics.median(scores[:10])


def test_the_sweeps_seed_is_the_samplers_unless_its_arguments_give_one(tmp_path):
    def run(sweep_seed, **kwargs):
        search = {"max_trials": 4, "seed": sweep_seed, "method_kwargs": {"scramble": True, **kwargs}}
        return sampled(Play(searching(tmp_path, "optuna.samplers:QMCSampler", **search)).run(bowl))

    assert run(0) != run(1) == run(7, seed=1)


def test_a_users_sampler_beside_the_config_keeps_its_state_across_a_resume(tmp_path):
    loaded = searching(tmp_path, "my_samplers:Ladder", max_trials=4, method_kwargs={"step": 0.125})
    play = Play(loaded).run(bowl, max_records=9).resumed().run(bowl)
    assert sampled(play) == [0.125, 0.375, 0.625, 0.875]


def test_a_sampler_that_passes_its_arguments_on_is_seeded(tmp_path):
    loaded = searching(tmp_path, "my_samplers:Forwarding", max_trials=3)
    assert sampled(Play(loaded).run(bowl)) == sampled(Play(loaded).run(bowl))


def test_a_numpy_number_becomes_a_plain_one_inside_the_range(tmp_path):
    space = {"x": {"min": 0.0, "max": 0.1}, "y": {"min": 0.0, "max": 0.7}}
    play = Play(searching(tmp_path, "my_samplers:SinglePrecision", space, max_trials=1)).run(bowl).resumed()
    assert play.results()[0][0] == {"x": 0.1, "y": pytest.approx(0.7)}


def test_optunas_grid_runs_the_values_that_it_is_given_and_then_ends_the_search(tmp_path):
    space = {"training.batch_size": [1, 2, 4], "kind": ["a", "b"], "x": {"min": 0.1, "max": 0.9, "step": 0.2}}
    grid = {"search_space": {"training.batch_size": [1, 2], "kind": ["b"], "x": [0.3]}}
    loaded = searching(tmp_path, "optuna.samplers:GridSampler", space, max_trials=9, method_kwargs=grid)
    play = Play(loaded).run(lambda _: training([1]), max_records=5).resumed().run(lambda _: training([1]))
    assert sorted(tuple(params.values()) for params, *_ in play.results()) == [(1, "b", 0.3), (2, "b", 0.3)]
    assert play.state.reason == "every setting that the sampler offers has been tried"


@pytest.mark.filterwarnings("ignore:Constraints have been set", "ignore::FutureWarning")
def test_cma_es_starts_from_the_values_that_it_is_given(tmp_path):
    space = SPACE | {"x": {"min": 0.0, "max": 1.0, "step": 0.1}}
    kwargs = {"x0": {"x": 0.7, "y": 0.5}, "sigma0": 0.001}
    loaded = searching(tmp_path, "optuna.samplers:CmaEsSampler", space, max_trials=3, method_kwargs=kwargs)
    assert sampled(Play(loaded).run(bowl))[1:] == [0.7, 0.7]


@pytest.mark.parametrize(
    ("method", "kwargs", "message"),
    [
        ("tpee", {}, r"x.yaml:\d+: search.method: 'tpee' is not a choice. Did you mean tpe\? For an Optuna"),
        ("optuna.samplers:QmcSampler", {}, r"search.method: .* has no QmcSampler. Did you mean QMCSampler\?"),
        ("nowhere:Sampler", {}, "search.method: no module named nowhere. Put it in"),
        ("optuna.pruners:NopPruner", {}, "search.method: .* must subclass optuna.samplers.BaseSampler"),
        ("optuna.samplers:QMCSampler", {"scrambel": True}, "search.method_kwargs: .*'scrambel'"),
        ("my_samplers:Ladder", {}, "search.method: .* missing 1 required positional argument: 'step'"),
        ("my_samplers:Ladder", {"step": 0.1, "fail_at": 3}, "search.method: .* ValueError: out of ideas"),
        ("my_samplers:Ladder", {"step": 0.75}, "search.method: .* for y is 1.5, outside 0.0 to 1.0"),
        ("my_samplers:Ladder", {"step": -1}, "search.method: .* for x is -1.0, outside 0.0 to 1.0"),
        (
            "optuna.samplers:CmaEsSampler",
            {"x0": {"x": 2}},
            "method_kwargs: x0 gives x the value 2",
        ),
        (
            "optuna.samplers:GridSampler",
            {"search_space": {"z": [1]}},
            "gives z the value 1, which",
        ),
        ("tpe", {"n_startup_trials": 1}, "search.method_kwargs: tpe takes none"),
    ],
)
def test_a_sampler_that_cannot_work_is_blamed_on_its_key(tmp_path, method, kwargs, message):
    with pytest.raises(InputError, match=message):
        Play(searching(tmp_path, method, method_kwargs=kwargs)).run(bowl)

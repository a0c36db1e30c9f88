import statistics

import pytest

from tests.orchestrator.support import Play, configured, training
from trials.errors import InputError

SPACE = {"x": {"min": 0.0, "max": 1.0}, "y": {"min": 0.0, "max": 1.0}}
OWN = """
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
"""


def bowl(trial):
    return training([abs(trial.params["x"] - 0.8) + abs(trial.params["y"] - 0.2)])


def searching(folder, method, **search):
    (folder / "my_samplers.py").write_text(OWN)
    return configured(folder, SPACE, search={"method": method, **search}, scheduler="none", metric="loss")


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
        ("tpe", {"n_startup_trials": 1}, "search.method_kwargs: tpe takes none"),
    ],
)
def test_a_sampler_that_cannot_work_is_blamed_on_its_key(tmp_path, method, kwargs, message):
    with pytest.raises(InputError, match=message):
        Play(searching(tmp_path, method, method_kwargs=kwargs)).run(bowl)

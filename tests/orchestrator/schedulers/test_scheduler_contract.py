"""Every registered scheduler must pass these."""

import itertools
import random

import pytest

from orchestrator.config.schema.registries import SCHEDULERS
from orchestrator.config.schema.search_space import fits_in
from orchestrator.schedulers import make_scheduler
from tests.orchestrator.support import EPOCH, Play, collapse, configured, progress
from trials.records import Ended, Evaluated, Started

EPOCHS = 4
KEY = "training.learning_rate"

pytestmark = pytest.mark.parametrize("name", SCHEDULERS)


def sweep(folder, name, seed=0, goal="maximize"):
    search, metric = {"method": "random", "max_trials": 8, "seed": seed}, {"name": "quality", "goal": goal}
    loaded = configured(folder, {KEY: {"min": 0.0, "max": 1.0}}, search=search, scheduler=name, metric=metric)
    scheduler, sign = make_scheduler(loaded.config.scheduler), 1 if goal == "maximize" else -1

    def records_of(trial):
        """A higher rate is better up to where it collapses, and every epoch helps."""
        if trial.params[KEY] > 0.9:
            return collapse()
        last = int(min(scheduler.pause_at(trial) or EPOCHS, EPOCHS))
        scores = {epoch: sign * epoch * trial.params[KEY] for epoch in range(1, last + 1)}
        curve = [Evaluated(score, at * EPOCH, at == EPOCHS, score, EPOCH) for at, score in scores.items()]
        done = [progress(each.compare_at, fraction_done=each.compare_at / EPOCH / EPOCHS) for each in curve]
        records = itertools.chain(*zip(done, curve, strict=True))
        return [Started(10, 0, {}), *records, Ended("completed" if last == EPOCHS else "interrupted")]

    return loaded, records_of


@pytest.mark.parametrize("seed", range(3))
def test_every_trial_ends_and_the_best_is_never_stopped(tmp_path, name, seed):
    loaded, records_of = sweep(tmp_path, name, seed)
    state = Play(loaded).run(records_of).state
    assert state.status == "completed"
    assert all(trial.is_finished for trial in state.trials.values())
    assert all(fits_in(loaded.config.parameters, trial.params) for trial in state.trials.values())
    trained = [trial for trial in state.trials.values() if trial.outcome != "collapsed"]
    assert max(trained, key=lambda trial: trial.params[KEY]).outcome == "completed"


@pytest.mark.parametrize("seed", range(3))
def test_kills_at_any_point_change_no_decision(tmp_path, name, seed):
    loaded, records_of = sweep(tmp_path, name, seed)
    rng, play = random.Random(seed), Play(loaded)
    while play.run(records_of, max_records=rng.randint(1, 25)).state.status == "running":
        play = play.resumed()
    assert play.results() == Play(loaded).run(records_of).results()


def test_minimizing_a_score_is_maximizing_its_negative(tmp_path, name):
    def decisions(goal):
        loaded, records_of = sweep(tmp_path, name, goal=goal)
        return [(params, outcome) for params, outcome, _ in Play(loaded).run(records_of).results()]

    assert decisions("minimize") == decisions("maximize")

"""ASHA and the median rule decide as Ray Tune's do, whose decisions stored sweeps replay."""

import random
from collections import namedtuple
from types import SimpleNamespace

import pytest
from ray.tune.schedulers import AsyncHyperBandScheduler, MedianStoppingRule

from orchestrator.config.schema.sections import SchedulerConfig
from orchestrator.schedulers import make_scheduler

TuneTrial = namedtuple("TuneTrial", "trial_id")
ALONE = SimpleNamespace(get_live_trials=list)


@pytest.mark.parametrize("name", ["asha", "median"])
def test_interleaved_trials_get_the_same_decisions(name):
    stops = 0
    for rng in map(random.Random, range(200)):
        grace, factor, sign = rng.choice([0.25, 0.3, 1, 2]), rng.choice([1.5, 2, 3]), rng.choice([1, -1])
        ours = make_scheduler(SchedulerConfig(type=name, grace_epochs=grace, reduction_factor=factor))
        shared = {
            "time_attr": "t",
            "metric": "s",
            "mode": "max" if sign > 0 else "min",
            "grace_period": grace,
        }
        tunes = MedianStoppingRule(**shared)
        if name == "asha":
            tunes = AsyncHyperBandScheduler(
                **shared, max_t=10_000, reduction_factor=factor, stop_last_trials=False
            )
        running = {TuneTrial(str(number)): 0 for number in range(10)}
        for trial in running:
            tunes.on_trial_add(ALONE, trial)
        while running:
            trial, score = rng.choice(list(running)), round(rng.random(), 1)  # with ties
            epochs = running[trial] = running[trial] + rng.choice([0.25, 0.5, 1, 3])
            is_stopped = tunes.on_trial_result(ALONE, trial, {"t": epochs, "s": score}) == "STOP"
            assert ours.should_stop(trial.trial_id, epochs, sign * score) == is_stopped
            stops += is_stopped
            if is_stopped or epochs >= 8:
                del running[trial]
    assert stops > 100

import math
import random

import pytest

from orchestrator.config.schema.sections import SchedulerConfig
from orchestrator.schedulers.forecast import ForecastScheduler
from orchestrator.sweep import resume
from tests.orchestrator.support import EPOCH, Play, configured, progress
from trials.records import Ended, Evaluated, Started

SPACE = {"x": {"min": 0.0, "max": 1.0}}
LEADER = [0.5, 0.7, 0.74, 0.75, 0.75]


def curve(scores, losses=None, outcome="completed", batch_size=10):
    """The records of a trial that is scored after half an epoch, and then after each."""
    records, epochs = [Started(batch_size, 42, {})], [0.5, *range(1, len(scores))]
    for at, (epoch, score) in enumerate(zip(epochs, scores, strict=True)):
        examples, loss = int(epoch * EPOCH), {"train_loss": losses[at]} if losses else {}
        records.append(progress(examples, fraction_done=epoch / epochs[-1], **loss))
        records.append(Evaluated(score, examples, epoch == epochs[-1], max(scores[: at + 1]), EPOCH))
    return [*records, Ended(outcome)]


def epochs_trained(folder, *curves):
    loaded = configured(folder, SPACE, search={"max_trials": len(curves)})
    trials = Play(loaded).run(lambda trial: curves[int(trial.id) - 1]).state.trials
    return [trial.examples_seen / EPOCH for trial in trials.values()]


@pytest.mark.parametrize(
    ("scores", "epochs"),
    [
        pytest.param([0.1, 0.12, 0.9, 0.9, 0.9], 1, id="slow and far behind"),
        pytest.param([0.1, 0.3, 0.55, 0.72, 0.8], 4, id="behind, but rising fast enough"),
        pytest.param([0.6, 0.71, 0.71, 0.71, 0.71], 2, id="ahead at first, and then level"),
        pytest.param([0.2, 0.2, 0.5, 0.7, 0.8], 4, id="at chance for an epoch"),
        pytest.param([0.2] * 5, 2, id="at chance for good"),
        pytest.param(LEADER, 4, id="tied"),
    ],
)
def test_a_trial_stops_when_its_forecast_falls_short(tmp_path, scores, epochs):
    assert epochs_trained(tmp_path, curve(LEADER), curve(scores)) == [4, epochs]


def test_a_lower_training_loss_carries_a_trial_over_a_flat_start(tmp_path):
    chance = curve([0.007] * 5, [2.7, 2.6, 2.4, 2.3, 2.2])
    late = [0, 0, 0, 0.2, 0.3]
    assert epochs_trained(tmp_path, chance, curve(late, [1, 0.3, 0.25, 0.2, 0.1])) == [4, 4]
    assert epochs_trained(tmp_path, chance, curve([0, 0, 0, 0, 0.3], [3] * 5)) == [4, 2]


def test_a_longer_trial_is_forecast_to_its_own_end(tmp_path):
    slow = [
        0.3,
        0.38,
        0.46,
        0.52,
        0.58,
        0.63,
        0.68,
        0.72,
        0.75,
        0.77,
        0.79,
        0.8,
        0.81,
        0.82,
        0.83,
        0.83,
        0.83,
    ]
    assert epochs_trained(tmp_path, curve(LEADER), curve(slow[:5]), curve(slow)) == [4, 1, 16]


@pytest.mark.parametrize("outcome", ["diverged", "collapsed", "failed"])
def test_a_leader_that_cannot_win_stops_no_one(tmp_path, outcome):
    assert epochs_trained(tmp_path, curve(LEADER, outcome=outcome), curve([0.1] * 5)) == [4, 4]


def test_scores_from_before_a_shrink_stop_no_one(tmp_path):
    shrunk = [*curve(LEADER)[:7], *curve([0.1] * 5, batch_size=5)]
    assert epochs_trained(tmp_path, shrunk, curve([0.2] * 5)) == [4, 4]


def test_a_leader_without_early_scores_stops_no_one_before_its_first():
    scheduler = ForecastScheduler(SchedulerConfig(grace_epochs=0.5))
    stops = []
    for trial, epochs, score in [("a", 1, 0.8), ("b", 0.25, 0.1), ("b", 0.5, 0.1), ("b", 1, 0.1)]:
        scheduler.on_progress(trial, epochs / 2, math.nan)
        stops.append(scheduler.should_stop(trial, epochs, score))
    assert stops == [False, False, False, True]


@pytest.mark.parametrize("seed", range(20))
def test_the_best_score_so_far_is_never_stopped_and_the_metrics_scale_changes_nothing(seed):
    def stops(scale, shift):
        rng, scheduler, best, found = random.Random(seed), ForecastScheduler(SchedulerConfig()), {}, []
        running = dict.fromkeys("abcdef", 0)
        while running:
            trial = rng.choice(sorted(running))
            running[trial] += 1
            score = rng.random() + 0.1 * running[trial]
            best[trial] = max(score, best.get(trial, 0))
            scheduler.on_progress(trial, running[trial] / 6, math.nan)
            if is_weak := scheduler.should_stop(trial, running[trial], scale * score + shift):
                assert best[trial] < max(best.values())
                found.append((trial, running[trial]))
            if is_weak or running[trial] == 6:
                del running[trial]
        return found

    assert stops(1, 0) == stops(1000, -5000) != []


@pytest.mark.parametrize(("grace", "points"), [(1, [0.5]), (0.25, [0.125, 0.25, 0.5]), (2.5, [2.5])])
def test_a_trial_has_two_scores_when_its_grace_ends(grace, points):
    assert ForecastScheduler(SchedulerConfig(grace_epochs=grace)).evaluation_epochs() == points


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "forecast"),
        ({"scheduler": {"grace_epochs": 1}}, "asha"),
        ({"scheduler": {"reduction_factor": 3}}, "asha"),
        ({"search": {"finalists": 2}}, "asha"),
        ({"search": {"method": "tpe"}}, "asha"),
    ],
)
def test_it_is_the_default_only_where_nothing_asks_for_asha(tmp_path, config, expected):
    assert configured(tmp_path, SPACE, **config).config.scheduler.type == expected


@pytest.mark.parametrize(
    ("config", "differences"),
    [
        ({}, []),
        ({"scheduler": None}, []),
        ({"scheduler": {}}, []),
        ({"scheduler": {"type": None}}, []),
        ({"scheduler": "forecast"}, ["scheduler.type: was asha, is now forecast"]),
        ({"scheduler": {"type": "forecast"}}, ["scheduler.type: was asha, is now forecast"]),
    ],
)
def test_a_sweep_that_began_under_the_earlier_default_resumes_with_it(tmp_path, config, differences):
    state = Play(configured(tmp_path, SPACE, scheduler="asha")).state
    today = resume.as_begun(configured(tmp_path, SPACE, **config), state)
    assert resume.differences(state, today.resolved(), {}) == differences

import random

import pytest

from orchestrator.search.samplers.observations import Observation, extrapolated_scores


def observed(*scores, outcome="stopped_early"):
    trial = Observation({}, outcome)
    for epoch, score in enumerate(scores, start=1):
        trial.add_score(score, 100 * epoch)
    return trial


def test_a_trial_gains_what_others_gained_from_where_it_stands():
    trials = [observed(1), observed(2, 3, outcome=None), observed(3, 6, 10, outcome="completed")]
    assert extrapolated_scores(trials) == [1 + (5 + 7) / 2, 3 + 4, 10]


def test_a_short_trial_that_completed_gains_nothing():
    assert extrapolated_scores([observed(1, outcome="completed"), observed(2, 5, outcome="completed")]) == [
        1,
        5,
    ]


def test_a_trial_gains_nothing_from_epochs_that_it_would_not_train():
    trials = [observed(1), observed(2, 3), observed(2, 3, 9)]
    for trial, epochs in zip(trials, (2, 2, 3), strict=True):
        trial.params = {"training.num_train_epochs": epochs}
    assert extrapolated_scores(trials) == [2, 3, 9]


@pytest.mark.parametrize(
    ("trial", "is_comparable", "has_no_result"),
    [
        (observed(1, outcome=None), True, False),
        (Observation({}, score=0.1), False, False),
        (observed(outcome="stopped_early"), False, False),
        (observed(1, outcome="failed"), False, True),
        (observed(1, outcome="diverged"), False, True),
    ],
)
def test_what_an_outcome_says_of_a_setting(trial, is_comparable, has_no_result):
    assert (trial.is_comparable, trial.has_no_result) == (is_comparable, has_no_result)


def test_a_score_off_the_rungs_stands_as_it_is():
    trial = Observation({})
    trial.add_score(0.4, None)
    assert extrapolated_scores([trial, observed(1, 2)]) == [0.4, 2]


def test_a_restart_replaces_the_scores_that_it_repeats():
    trial = observed(1, 2, 3)
    trial.add_score(1.5, 200)
    assert trial.curve == {100: 1, 200: 1.5}


@pytest.mark.parametrize("seed", range(20))
def test_forecasts_keep_the_order_within_a_rung_and_ignore_the_order_of_trials(seed):
    draw = random.Random(seed)
    trials = [observed(*sorted(draw.random() for _ in range(draw.randint(1, 4)))) for _ in range(12)]
    finals = extrapolated_scores(trials)
    assert extrapolated_scores(trials[::-1]) == finals[::-1]
    for point in (100, 200, 300, 400):
        rung = sorted((each.score, finals[at]) for at, each in enumerate(trials) if each.reached == point)
        assert [final for _, final in rung] == sorted(final for _, final in rung)
        assert all(final >= score for score, final in rung)

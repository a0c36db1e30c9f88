import math
import random

import pytest

from tests.orchestrator.support import EPOCH, Play, collapse, configured, progress, training
from trials.records import Ended, Evaluated, Started

CRASH = Ended("failed", "killed", "crash")


def played(folder, scripts, **config):
    """Each trial takes the next of its script's attempts."""
    left = [iter(script) for script in scripts]
    loaded = configured(folder, {"which": list(range(len(scripts)))}, **config)
    return Play(loaded).run(lambda trial: next(left[trial.params["which"]]))


def outcomes(play):
    return [trial.outcome for trial in play.state.trials.values()]


def test_asha_stops_weak_trials_at_its_rungs_and_never_at_the_last_evaluation(tmp_path):
    curves = [[0.5, 0.6, 0.7, 0.8], [0.1] * 4, [0.6, 0.2, 0.9, 0.9], [0.9, 0.9, 0.1, 0.1]]
    play = played(tmp_path, [[training(curve)] for curve in curves], scheduler="asha")
    assert outcomes(play) == ["completed", "stopped_early", "stopped_early", "completed"]
    assert [trial.examples_seen // EPOCH for trial in play.state.trials.values()] == [4, 1, 2, 4]
    assert "ASHA stopped it after 100 examples" in play.state.trials["002"].reason


def test_the_median_rule_waits_for_three_trials_and_the_grace_period(tmp_path):
    curves = [[0.5] * 4, [0.1] * 4, [0.6] * 4, [0.2] * 4]
    scheduler = {"type": "median", "grace_epochs": 2}
    play = played(tmp_path, [[training(curve)] for curve in curves], scheduler=scheduler)
    assert outcomes(play) == ["completed"] * 3 + ["stopped_early"]
    assert play.state.trials["004"].examples_seen == 2 * EPOCH


def test_a_goal_of_minimize_turns_the_rungs_and_the_ranking_round(tmp_path):
    scripts = [[training([score, score])] for score in (0.5, 0.9, 0.1)]
    play = played(tmp_path, scripts, scheduler="asha", metric="loss")
    assert outcomes(play) == ["completed", "stopped_early", "completed"]
    assert play.state.winner().id == "003"


def test_a_trial_stopped_early_can_win_and_one_that_collapsed_or_diverged_cannot(tmp_path):
    late = [[*training([0.99, 0.99])[:3], Ended(outcome, "why")] for outcome in ("collapsed", "diverged")]
    scripts = [
        [training([0.3, 0.8, 0.3])],
        [training([0.9, 0.1, 0.1])],
        [collapse()],
        *([each] for each in late),
    ]
    play = played(tmp_path, scripts, scheduler="asha")
    assert outcomes(play) == ["completed", "stopped_early", "collapsed", "collapsed", "diverged"]
    assert play.launched[-1] == ("002", "test")
    assert [job for _, job in play.launched].count("test") == 1


def test_a_score_that_is_not_finite_enters_no_rung(tmp_path):
    unscored = [Started(10, 0, {}), Evaluated(math.inf, EPOCH, False, None), Ended("completed")]
    play = played(tmp_path, [[unscored], [training([0.1, 0.2])]], scheduler="asha")
    assert (outcomes(play), play.state.winner().id) == (["completed", "completed"], "002")


def test_a_restarted_trial_is_not_judged_twice_at_one_rung(tmp_path):
    curve = training([0.5, 0.5, 0.5])
    play = played(tmp_path, [[[*curve[:3], CRASH], curve]], scheduler="median")
    assert (outcomes(play), play.state.trials["001"].restarts) == (["completed"], 1)


def test_restarts_are_bounded(tmp_path):
    play = played(tmp_path, [[[CRASH]] * 9], recovery={"max_restarts": 2})
    assert (outcomes(play), len(play.launched)) == (["failed"], 3)


def test_kills_for_memory_halve_the_pass_and_end_in_a_collapse(tmp_path):
    killed = [Started(64, 0, {}), progress(0, settled=8), Ended("failed", "killed", "memory")]
    bounds = []
    play = Play(configured(tmp_path, {})).run(lambda trial: bounds.append(trial.max_micro_batch) or killed)
    assert (bounds, outcomes(play)) == ([None, 4, 2, 1], ["collapsed"])


def test_a_collapse_tries_each_tier_before_it_is_pruned(tmp_path):
    scripts = [[collapse(), training([0.5])], [collapse()] * 3]
    play = played(tmp_path, scripts, resources={"tiers": [{"cpus": 2}, {"gpus": 1}]})
    assert [(each.outcome, each.tier) for each in play.state.trials.values()] == [
        ("completed", 1),
        ("collapsed", 2),
    ]


@pytest.mark.parametrize(
    ("errors", "status", "count"),
    [("aaaaa", "failed", 3), ("abaaa", "completed", 5), ("-aaaa", "completed", 5)],
)
def test_only_the_same_error_in_the_first_trials_stops_the_sweep(tmp_path, errors, status, count):
    play = played(tmp_path, [[training([1]) if each == "-" else [Ended("failed", each)]] for each in errors])
    assert (play.state.status, len(play.state.trials)) == (status, count)


def test_a_full_disk_interrupts_the_sweep_and_fails_no_trial(tmp_path):
    play = played(tmp_path, [[[Ended("failed", "the disk is full", "storage")]], [training([1])]])
    assert (play.state.status, play.state.reason, outcomes(play)) == (
        "interrupted",
        "the disk is full",
        ["interrupted"],
    )
    assert outcomes(play.resumed().run(lambda trial: training([1]))) == ["completed"] * 2


def test_starting_over_at_a_smaller_batch_forgets_the_score(tmp_path):
    play = played(
        tmp_path, [[[*training([0.9, 0.9], batch_size=64)[:3], Started(20, 0, {}), Ended("completed")]]]
    )
    assert (play.state.trials["001"].batch_size, play.state.winner()) == (20, None)


def landscape(trial):
    x = trial.params["x"]
    return collapse() if x > 0.8 else training([x * epoch * (1 - x) for epoch in (1, 2, 3, 4)])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("scheduler", ["asha", "median"])
def test_kills_at_any_point_change_neither_the_search_nor_the_pruning(tmp_path, scheduler, seed):
    space = {"x": {"min": 0.0, "max": 1.0}}
    loaded = configured(tmp_path, space, search={"max_trials": 10, "seed": seed}, scheduler=scheduler)
    draw, play = random.Random(seed), Play(loaded)
    while play.run(landscape, max_records=draw.randint(1, 25)).state.status == "running":
        finished = {trial.id for trial in play.state.trials.values() if trial.is_finished}
        play = play.resumed()
        play.run(landscape, max_records=0)
        assert not finished & {trial for trial, job in play.launched if job == "train"}
        play = play.resumed()
    assert play.results() == Play(loaded).run(landscape).results()


def test_a_kill_between_a_weak_score_and_its_stop_still_stops_the_trial(tmp_path):
    play = played(tmp_path, [[training([0.5, 0.5])], [training([0.1, 0.9])]], scheduler="asha")
    lines = play.folder.ledger.read_text().splitlines(keepends=True)
    play.folder.ledger.write_text(
        "".join(lines[: next(at for at, line in enumerate(lines) if "stopped_early" in line)])
    )
    assert outcomes(play.resumed()) == ["completed", "stopped_early"]


def test_raising_max_trials_gives_the_sweep_that_asked_for_more_at_once(tmp_path):
    def loaded(count):
        return configured(tmp_path, {"x": {"min": 0.0, "max": 1.0}}, search={"max_trials": count})

    extended = Play(loaded(5)).run(landscape).resumed(loaded(9)).run(landscape)
    assert extended.results() == Play(loaded(9)).run(landscape).results()

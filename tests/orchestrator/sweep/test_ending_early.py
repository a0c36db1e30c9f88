"""Checks the settings that a search begins with, and its end on patience or device-hours."""

from orchestrator.ledger.state import SweepState
from orchestrator.ledger.summary import summarise
from orchestrator.report.final_summary import closing_lines
from orchestrator.search.warm_start import first_settings
from orchestrator.sweep.resume import is_extended
from tests.orchestrator.support import Play, collapse, configured, training
from trials.records import DeviceUsed

SCORES = {"x": [0.5, 0.4, 0.7, 0.71, 0.3, 0.2, 0.1, 0.9]}


def by_x(trial):
    return training([round(trial.params["x"], 1)]) if trial.params["x"] else collapse()


def tried(play):
    return [trial.params["x"] for trial in play.state.trials.values()]


def test_patience_counts_ties_and_survives_a_kill_and_can_be_raised(tmp_path):
    loaded = configured(tmp_path, SCORES, search={"patience": 2})
    play = Play(loaded).run(by_x, max_records=17).resumed().run(by_x)
    assert (tried(play), play.launched[-1]) == (SCORES["x"][:5], ("003", "test"))
    reason = "Reason: the last 2 trials brought no gain, and search.patience is 2"
    assert reason in closing_lines(summarise(play.state, play.folder))
    play = play.resumed().run(by_x)
    assert tried(play) == SCORES["x"][:5]

    more = configured(tmp_path, SCORES, search={"patience": 5})
    assert is_extended(play.state, more.config.search) and not is_extended(play.state, loaded.config.search)
    play = play.resumed(more).run(by_x)
    assert (tried(play), play.state.reason) == (SCORES["x"], None)


def test_patience_begins_at_the_first_score_and_leaves_the_finalists_their_reruns(tmp_path):
    search = {"patience": 1, "finalists": 1}
    play = Play(configured(tmp_path, {"x": [0, 0.5, 0.4, 0.9]}, search=search)).run(by_x)
    assert tried(play) == [0, 0.5, 0.4, 0.5, 0.5]


def test_a_running_trial_outlasts_the_patience_and_its_gain_renews_it(tmp_path):
    play = Play(configured(tmp_path, {"x": [0.5, 0.4, 0.7, 0.9]}, search={"patience": 1}))
    *ended, running = (play.controller.next_attempt() for _ in range(3))
    for attempt in ended:
        play.controller.on_records(attempt, by_x(attempt.trial))
    assert play.controller.next_attempt() is None
    play.controller.on_records(running, by_x(running.trial))
    assert running.trial.outcome == "completed"
    assert play.controller.next_attempt().trial.params == {"x": 0.9}


def test_the_device_hours_count_what_is_unwritten_and_what_came_before_a_resume(tmp_path):
    def costing(trial):
        started, *records = training([trial.params["x"]] * 3)
        return [started, *(each for record in records for each in (DeviceUsed(4), record))]

    loaded = configured(tmp_path, SCORES, search={"max_device_hours": 0.01})
    play = Play(loaded).run(costing, max_records=15).resumed().run(costing)
    assert [each[1] for each in play.results()] == ["completed", "stopped_early"]
    assert (play.state.device_seconds, play.launched[-1]) == (36, ("001", "test"))
    assert play.state.reason == "the sweep's 0.01 device-hours are used up"
    more = configured(tmp_path, SCORES, search={"max_device_hours": 0.015})
    assert len(play.resumed(more).run(costing).results()) == 3


def test_start_with_comes_between_the_champion_and_the_warm_start_and_may_grow(tmp_path):
    Play(configured(tmp_path, SCORES)).run(by_x)
    search = {"start_with": [{"x": 0.2}, {"x": 0.9}], "warm_start": 1, "max_trials": 3}
    loaded = configured(tmp_path, SCORES, search=search)
    first = first_settings(loaded, SweepState(), [{"x": 0.3, "gone": 1}])
    assert [each["x"] for each in first] == [0.3, 0.2, 0.9, 0.7]
    play = Play(loaded).run(by_x)
    more = configured(tmp_path, SCORES, search=search | {"start_with": [{"x": 0.1}], "max_trials": 4})
    assert tried(play.resumed(more).run(by_x)) == [0.2, 0.9, 0.7, 0.1]

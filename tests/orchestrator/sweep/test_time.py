"""Checks that the time budget bounds the whole command, and what `status` says of the time."""

import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from orchestrator.ledger import events
from orchestrator.ledger.caveats import UNCHECKED, caveats
from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.time_left import progress_of
from orchestrator.report.final_summary import closing_lines
from orchestrator.schedulers.time_budget import TimeBudget, counted_startup
from orchestrator.signals import Deadline, Interrupted, Signals
from tests.orchestrator.support import Play, configured, progress, training
from tests.orchestrator.sweep.test_adapters import DONE, sweep
from trials import records

UP = "the sweep's 60 minutes are up"


def test_the_deadline_counts_from_the_commands_start_and_over_resumes():
    hour = TimeBudget(60)
    assert hour.deadline(1000) == Deadline(1000 + 30 + 3600 + 360, UP)
    assert hour.deadline(1000, trials_began=1010).at == 1010 + 3600 + 360
    assert hour.deadline(1000, spent=600, trials_began=2000).at == 1030 + 3000 + 360
    assert TimeBudget(0.01).deadline(0, spent=7200).at == 30 + 7200 + 45
    assert hour.deadline_to_compare(Deadline(5000), now=4990).at == 4990 + 360
    assert not TimeBudget(None).deadline(0, spent=10**9).has_passed


def test_a_slow_start_comes_off_the_trials_time(tmp_path):
    class SlowStart(Play):
        def begin(self, started, store):
            return super().begin(replace(started, startup_seconds=counted_startup(95)), store)

    for minutes, trials in ((1, 0), (2, 1)):
        play = SlowStart(configured(tmp_path, {"x": [1]}, search={"max_minutes": minutes}))
        assert len(play.run(lambda trial: training([1])).state.trials) == trials


def until_time_is_up(play, hung):
    """Plays the jobs up to the one that hangs. Trial n scores n."""
    while attempt := play.controller.next_attempt():
        if f"{attempt.job} {int(attempt.trial.id)}" == hung:
            play.controller.stop("interrupted", UP)
            assert play.controller.on_records(attempt, []) == (attempt.job == "train")
        elif attempt.job == "train":
            play.controller.on_records(attempt, training([int(attempt.trial.id)]))
        else:
            play.controller.on_records(attempt, [records.Tested({}), DONE][attempt.job == "merge" :])
    play.controller.close()
    return play.state


@pytest.mark.parametrize(
    ("hung", "status", "notes"),
    [
        ("train 4", "interrupted", []),
        ("merge 4", "interrupted", []),
        ("test 4", "completed", [UNCHECKED, "trial 003: it could not be merged"]),
        ("merge 3", "completed", ["trial 003: it could not be merged"]),
    ],
)
def test_at_the_deadline_a_sweep_completes_only_with_a_usable_winner(tmp_path, hung, status, notes):
    play = Play(sweep(tmp_path, keep_models=2, search={"max_minutes": 60}))
    state = until_time_is_up(play, hung)
    assert state.status == status and state.reason.startswith(UP)
    found = [each for each in caveats(state) if "noise" not in each]
    assert [each[: len(note)] for each, note in zip(found, notes, strict=True)] == notes
    state = until_time_is_up(play.resumed(), None)
    assert state.status == "completed" and UNCHECKED not in caveats(state)


def test_the_deadline_interrupts_the_preparations_but_nothing_after_them():
    signals = Signals()
    signals.deadline = Deadline(time.monotonic() + 0.05, UP)
    with pytest.raises(Interrupted, match=UP) as raised, signals.within_deadline():
        time.sleep(100)
    assert raised.value.exit_status == 1 and signal.getsignal(signal.SIGALRM) != signals._expire


STOPS = """
import os, signal, sys, time
from orchestrator import signals as module
module.MAX_SECONDS_TO_STOP = 0.1
signal.signal(signal.SIGHUP, getattr(signal, sys.argv[1]))
(signals := module.Signals()).install()
with signals.deferred():
    os.kill(os.getpid(), signal.SIGHUP)
    time.sleep(100 if signals.received else 0)
"""


@pytest.mark.parametrize(("inherited", "status"), [("SIG_DFL", 129), ("SIG_IGN", 0)])
def test_a_stop_that_hangs_is_cut_short_and_nohup_is_honoured(inherited, status):
    ended = subprocess.run([sys.executable, "-c", STOPS, inherited], capture_output=True, text=True)
    assert (ended.returncode, "cut short" in ended.stderr) == (status, bool(status))


def test_status_has_each_trials_last_progress_and_the_time_left(tmp_path):
    play = Play(configured(tmp_path, {"x": [1, 2, 3, 4, 5]}, search={"max_minutes": 60}))
    ((started, _),) = read_events(play.folder.ledger)
    history = [replace(started, time=0)]
    for trial, at in (("001", 0), ("002", 200), ("003", 290)):
        history += [events.TrialCreated(trial, {}, {}, None, time=at), events.TrialLaunched(trial, time=at)]
    history += [
        events.Reported("001", progress(100, fraction_done=1), time=200),
        events.TrialEnded("001", "completed", None, time=200),
        events.Reported("002", progress(10, fraction_done=0.1), time=220),
        events.Reported("002", progress(50, fraction_done=0.5), time=260),
        events.Reported("002", records.Working(), time=280),
        events.Reported("002", records.DeviceUsed(30), time=295),
    ]
    history.sort(key=lambda event: event.time)
    found = progress_of(history, now=300)
    assert [(each["seconds_since_progress"], each["seconds_left"]) for each in found["trials"]] == [
        (100, None),
        (20, 50),
        (None, None),
    ]
    assert found["trials"][1]["last_progress"] == "1970-01-01T00:04:40+00:00"
    assert (found["seconds_left"], found["budget_seconds_left"]) == ((50 + 190 + 2 * 200) / 2, 3300)
    assert progress_of(history, now=3590)["seconds_left"] == 10

    for event in history[1:]:
        play.state.apply(event)
    summary = summarise(play.state, play.folder)
    trials = [own | more for own, more in zip(summary["trials"], found["trials"], strict=True)]
    lines = closing_lines(summary | found | {"trials": trials})
    assert "002    running  50%   20 s ago       50 s" in lines
    assert "003    running  0%    none yet       -" in lines
    assert "Time left: about 5 min, with 55 min left of search.max_minutes." in lines

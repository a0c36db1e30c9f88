"""A job sends one message to a server on loopback, and a notifier in trouble costs only a warning."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from orchestrator.config.loader import PythonConfig
from orchestrator.config.validation.notify_urls import peek_urls
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.sweep_dir import Locked
from orchestrator.notifying import delivery
from orchestrator.notifying.notifier import notifying
from orchestrator.retraining.decision import Result
from tests.end_to_end.support import wait_for
from tests.orchestrator.notifying.support import TOKEN, opened_inbox
from tests.orchestrator.support import Play, configured, training

PROMOTED = Result("promoted", "it is *better* <b>", 2).as_data()


@pytest.fixture
def inbox():
    with opened_inbox() as inbox:
        yield inbox


@pytest.fixture
def job(tmp_path):
    job = SimpleNamespace(warnings=[], received=None, deferred=contextlib.nullcontext)
    job.warn = job.warnings.append  # It stands for the terminal and for the signals.
    job.notifying = lambda urls: notifying(
        "Sweep", PythonConfig(tmp_path / "x", json.dumps({"name": "nightly", "notify": urls})), (), job, job
    )
    return job


def test_notifiers_that_are_down_or_hang_cost_a_warning_each_and_hold_up_no_other(
    job, inbox, monkeypatch, capfd
):
    monkeypatch.setattr(delivery, "MAX_SECONDS", 3600)  # Only the limit of a stop can end this.
    monkeypatch.setattr(delivery, "MAX_SECONDS_IN_A_STOP", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refusing = f"json://127.0.0.1:{closed.getsockname()[1]}/{TOKEN}"
        urls = [inbox.at("hangs"), inbox.at("down"), refusing, f"{inbox.url}?format=html"]
        with job.notifying(urls) as notifier:
            notifier.on_decision(PROMOTED, "x@champion")
            notifier.is_stopping = lambda: inbox.messages and not inbox.is_closed.wait(1)
    [message] = inbox.take()
    assert (message["type"], message["title"]) == ("success", "Sweep nightly promoted")
    assert "&lt;" in message["message"] and "<b>" not in message["message"]
    assert [each.partition(". ")[0] for each in job.warnings] == [
        "notify: URL 1 (json://) did not answer within 0 seconds",
        "notify: URL 2 (json://) did not take the message",
        "notify: URL 3 (json://) did not take the message",
    ]
    assert TOKEN not in f"{job.warnings} {capfd.readouterr()}"


def test_a_crash_is_told_and_raised_again(job, inbox):
    with pytest.raises(KeyError), job.notifying(inbox.url):
        raise KeyError("postgresql://me:hunter22@db")
    [message] = inbox.take()
    assert (message["type"], message["title"]) == ("failure", "Sweep nightly failed")
    assert "the driver crashed: KeyError" in message["message"] and "hunter22" not in message["message"]
    assert job.warnings == []


def test_a_late_error_leaves_the_results_message(job, inbox):
    with pytest.raises(OSError, match="full"), job.notifying([inbox.url]) as notifier:
        notifier.on_decision(PROMOTED, "x@champion")
        raise OSError("full")
    assert [each["type"] for each in inbox.take()] == ["success"]


def test_a_job_that_finds_the_lock_held_says_nothing(job, inbox):
    with pytest.raises(Locked), job.notifying([inbox.url]):
        raise Locked("held")
    assert (inbox.take(), job.warnings) == ([], [])


def test_a_sweep_that_had_ended_is_news_only_if_it_has_done_more(job, inbox, tmp_path):
    play = Play(configured(tmp_path, {})).run(lambda trial: training([0.5]))
    summary = summarise(play.state, play.folder)
    for changes, count in (({}, 0), ({"device_seconds": 1}, 1)):
        with job.notifying(inbox.url) as notifier:
            notifier.on_resuming(play.folder)
            notifier.on_summary(summary | changes, "")
        assert len(inbox.take()) == count


KILLED = """
import os, sys
from orchestrator.notifying.delivery import Delivery
from orchestrator.notifying.messages import Message
delivery = Delivery(sys.argv[1:], Message("failure", "killed", "body"))
os.kill(os.getpid(), 9)
"""


def test_a_driver_that_is_killed_is_told_of(inbox):
    assert subprocess.run([sys.executable, "-c", KILLED, inbox.url]).returncode == -signal.SIGKILL
    assert [each["title"] for each in wait_for(lambda: inbox.messages, "the message")] == ["killed"]


NEVER_RETURNS = """
import json, sqlite3, sys, time
from pathlib import Path
from orchestrator import signals as module
from orchestrator.config.loader import PythonConfig
from orchestrator.notifying import delivery
from orchestrator.notifying.notifier import notifying
url, database, end = sys.argv[1:]
module.MAX_SECONDS_TO_STOP = 0.1
module.SECONDS_TO_TELL = delivery.MAX_SECONDS_IN_A_STOP = 60
(signals := module.Signals()).install()
(holder := sqlite3.connect(database)).execute("BEGIN EXCLUSIVE")
with notifying("Sweep", PythonConfig(Path("x"), json.dumps({"notify": url})), (), None, signals):
    signals.deadline = module.Deadline(time.monotonic() + (1 if end == "deadline" else 1000), "time is up")
    with signals.within_deadline():
        print(flush=True)
        sqlite3.connect(database, timeout=1000).execute("SELECT * FROM sqlite_master")
"""


@pytest.mark.parametrize(
    ("end", "status", "kind", "reason"),
    [("deadline", 1, "failure", "Stopped: time is up"), ("signal", 143, "warning", "Interrupted by SIGTERM")],
)
def test_a_query_that_runs_no_signal_handler_is_cut_short_and_told_of(
    inbox, tmp_path, end, status, kind, reason
):
    command = [sys.executable, "-c", NEVER_RETURNS, inbox.url, tmp_path / "rows.db", end]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        if end == "signal":
            time.sleep(1)
            process.terminate()
        assert process.wait() == status
        assert "cut short" in (errors := process.stderr.read()) and 'File "<string>"' in errors
    [message] = inbox.take()
    assert message["type"] == kind and message["message"].startswith(f"Reason: {reason}")


def test_without_urls_no_process_starts(job, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    with job.notifying("${UNSET_URL:-}") as notifier:
        notifier.on_decision(PROMOTED, "x@champion")
    assert (notifier.message, job.warnings) == (None, [])


@pytest.mark.parametrize(
    ("text", "overrides", "urls"),
    [
        ("notify: ${URL}\ndata: ${UNSET}\nbogus: 1", [], ["a://b"]),
        ('notify: ["${UNSET:-}", "${URL}", "${UNSET}", null, [x]]', [], ["a://b"]),
        ("notify: a://b", ["notify=c://d", "name"], ["c://d"]),
        ("notify: a://b", ["notify="], []),
        ("name: x", [], []),
        ("notify:", [], []),
        ("notify: {a: b}", ["notify=[", "notify"], []),
        ("notify: [", [], []),
        ("- a://b", [], []),
    ],
)
def test_the_urls_are_found_in_a_config_that_does_not_load(tmp_path, monkeypatch, text, overrides, urls):
    monkeypatch.setenv("URL", "a://b")
    assert peek_urls(tmp_path / "x.yaml", text, overrides) == urls

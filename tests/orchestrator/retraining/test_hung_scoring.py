"""A scoring job hangs, or outlasts the time budget. The fault benchmark does the same on a real cluster."""

from types import SimpleNamespace

import pytest

from orchestrator.ledger.state import Trial
from orchestrator.retraining.scoring import Scorer
from orchestrator.signals import Deadline, Interrupted, Signals
from orchestrator.sweep import scratch_session
from trials.records import Ended, Scored

HUNG = Ended("failed", "it made no progress", "crash", stacks="line 7 in __getitem__")


def score(monkeypatch, run_attempts, signals):
    scorer, warnings = Scorer([Trial("challenger", {})], max_restarts=1), []
    monkeypatch.setattr(scratch_session, "run_attempts", run_attempts)
    scratch_session.run_to_the_end(scorer, None, signals, SimpleNamespace(warn=warnings.append))
    return scorer, warnings


def test_it_is_restarted_and_its_stacks_are_printed(monkeypatch):
    def run_attempts(controller, *_):
        for records in ([HUNG], [Scored([1]), Ended("completed")]):
            controller.on_records(controller.next_attempt(), records)

    scorer, (warning,) = score(monkeypatch, run_attempts, Signals())
    assert (scorer.statistics, scorer.failure) == ({"challenger": [1]}, None)
    assert warning.startswith("the score job (challenger) is killed") and warning.endswith(HUNG.stacks)


def test_the_deadline_ends_the_command_without_a_verdict(monkeypatch):
    signals = Signals()
    signals.deadline = Deadline(0, "the time is up")
    with pytest.raises(Interrupted, match="the time is up") as raised:
        score(monkeypatch, lambda controller, *_: controller.stop("interrupted", "the time is up"), signals)
    assert raised.value.exit_status == 1

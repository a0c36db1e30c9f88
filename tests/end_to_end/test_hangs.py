"""Trials and tests hang with the GIL held. The sweeps run side by side, since they mostly wait."""

import contextlib
import json
import os
import pty
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.end_to_end.support import Project, Records, by, wait_for

SHORTER_WAITS = """
from orchestrator.cli.app import app
from orchestrator.schedulers import time_budget
time_budget.MIN_GRACE_SECONDS = 8
app()
"""
# The signal comes when Ray has been left, and MLflow takes the last records.
TERMINATED_AT_THE_END = """
import signal
from orchestrator.cli.app import app
from orchestrator.tracking.writer import Writer
finish = Writer.finish
Writer.finish = lambda writer, **options: signal.raise_signal(signal.SIGTERM) or finish(writer, **options)
app()
"""
# It makes the terminal its own, as a login over ssh does.
ON_A_TERMINAL = """
import fcntl, os, runpy, sys, termios
terminal = os.open(sys.argv.pop(1), os.O_RDWR)
fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
for descriptor in (0, 1, 2):
    os.dup2(terminal, descriptor)
runpy.run_module("orchestrator", run_name="__main__")
"""


def sweep_with_shorter_waits(project):
    return project.start_program(
        [sys.executable, "-c", SHORTER_WAITS, "sweep", str(project.config), "--json"]
    )


def start_stalls(project):
    recovery = {"checkpoint_seconds": 0, "stall_seconds": 8}
    project.write_scripted({"twin": [1, 2]}, recovery=recovery, resources={"workers": 2, "cpus": 0.5})
    for sign in ("hang-fine-2", "hang-in-test"):
        (project.signs / sign).touch()
    return project.start("sweep", "--json")


def start_budget(project):
    project.write_scripted({"twin": [1]}, search={"max_minutes": 0.4})
    (project.signs / "hang-in-test").touch()
    return sweep_with_shorter_waits(project)


def lose_the_terminal(project):
    """One trial is hung and another is training when the terminal closes."""
    project.write_scripted({"twin": [1, 2]}, recovery={"checkpoint_seconds": 1000}, resources={"cpus": 0.5})
    for sign in ("hang-fine-1", "hold-fine-2"):
        (project.signs / sign).touch()
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    command = [sys.executable, "-c", ON_A_TERMINAL, os.ttyname(theirs), "sweep", str(project.config)]
    run = project.start_program(command, TERM="xterm")

    def both_are_under_way():
        with contextlib.suppress(BlockingIOError):
            os.read(ours, 1 << 16)
        return all((project.signs / sign).exists() for sign in ("hang-fine-1.taken", "held-fine-2"))

    run.wait_for(both_are_under_way, "both trials")
    status = project.start("status")
    run.wait_for(lambda: both_are_under_way() and status.process.poll() is not None, "the status")
    for end in (theirs, ours):
        os.close(end)
    return run, status


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        told = SimpleNamespace()
        stalls, budget, hangup = (
            stack.enter_context(contextlib.closing(Project(tmp_path_factory.mktemp("project"))))
            for _ in range(3)
        )
        told.budget = start_budget(budget)
        told.budget.wait_for((budget.signs / "hang-in-test.taken").exists, "the test to hang")
        told.stalls = start_stalls(stalls)
        told.hangup, told.status = lose_the_terminal(hangup)
        told.budget.ends_with(0)
        told.resumed = budget.start_program(
            [sys.executable, "-c", TERMINATED_AT_THE_END, "sweep", str(budget.config), "--resume", "--json"]
        )
        told.hangup.ends_with(128 + signal.SIGHUP)
        (told.stored,) = hangup.folder.glob("sweeps/x/*/summary.json")
        told.stalls.ends_with(0), told.resumed.ends_with(0)
        wait_for(lambda: not hangup.processes(), "the hung processes to end")
        yield told


def test_a_trial_with_a_hung_rank_is_restarted_and_ends_as_its_twin_did(story):
    trials = by(story.stalls.summary, "twin")
    assert trials[2]["restarts"] >= 1 and trials[2]["outcome"] == "completed"
    assert trials[2]["score"] == pytest.approx(trials[1]["score"], abs=1e-6)
    assert "trial 002: it made no progress for 8 seconds (recovery.stall_seconds)" in story.stalls.err
    log = Path(story.stalls.summary["directory"], "trials", "002", "trial.log").read_text()
    assert "in hang_if_told" in log and "Rank 1" in log
    assert len(Records(story.stalls.summary).children) == 2


def test_a_hung_test_is_restarted(story):
    best = story.stalls.summary["best"]
    assert best["test_metrics"]["recall@10"] > 0.5
    assert "its test job is restarted: it made no progress" in story.stalls.err
    assert "in hang_if_told (scripted.py:" in story.stalls.err
    assert "in __getitem__" in Path(best["model_dir"]).with_name("trial.log").read_text()


def test_the_budget_ends_a_hung_test_and_a_resume_makes_up_for_it(story):
    cut, resumed = story.budget.summary, story.resumed.summary
    assert (cut["status"], cut["reason"]) == ("completed", "the sweep's 0.4 minutes are up")
    assert not cut["best"]["test_metrics"] and "the time was up before" in cut["best"]["caveats"][0]
    assert resumed["best"]["test_metrics"]["recall@10"] > 0.5 and not resumed["best"]["caveats"]


def test_sigterm_after_ray_has_been_left_costs_no_result(story):
    assert (story.resumed.process.returncode, story.resumed.summary["status"]) == (0, "completed")


def test_a_closed_terminal_saves_and_closes_although_a_trial_hangs(story):
    summary = json.loads(story.stored.read_text())
    assert (summary["status"], summary["reason"]) == ("interrupted", "interrupted by SIGHUP")
    assert [run.info.status for run in Records(summary).all] == ["KILLED"] * 3
    saved = {path.parents[1].name for path in story.stored.parent.glob("trials/*/*/manifest.json")}
    assert saved == {"002"}
    assert "cut short" not in story.stored.with_name("driver.log").read_text()


def test_status_shows_each_trials_last_progress(story):
    lines = story.status.out.splitlines()
    rows = lines[lines.index("trial  state    done  last progress  time left") + 1 :]
    assert all(" s ago " in row for row in rows[:2]) and rows[3].startswith("Time left: ")

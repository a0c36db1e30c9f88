"""Runs the commands on settings that the smoke test refuses, waits for, or sends to a worker."""

import sys

import pytest

from tests.end_to_end.support import wait_for

SCRIPT = """
import os, pathlib, time
import scripted

def build(settings):
    is_on_a_worker = "RAY_JOB_ID" in os.environ
    if settings["kind"] == "hangs" or (settings["kind"] == "large" and not is_on_a_worker):
        hog = b"x" * 300_000_000 * (settings["kind"] == "large")
        pathlib.Path(settings["model.signs"], "waits").touch()
        time.sleep(1000)
    given = scripted.build(settings)
    given["train_dataset"][100]["labels"] = 2
    return given
"""
WITH_A_SMALL_HEAD = """
import os, sys
from orchestrator.cli.app import app
from trials.batching.memory import host_ram

free_ram, driver = host_ram.free_ram, os.getpid()
host_ram.free_ram = lambda: 400_000_000 if os.getpid() == driver else free_ram()
app(sys.argv[1:])
"""
BAD_ROW = "x.yaml:7: task: the first step fails on row 101 of the train split"


@pytest.fixture
def configure(project):
    (project.folder / "smoky.py").write_text(SCRIPT)
    return lambda kind: project.write_scripted({"kind": [kind]}, task="smoky:build")


def assert_nothing_is_left(project):
    assert wait_for(lambda: not project.processes(), "the command's processes to end")
    made = [path for path in project.folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.name for path in made} == {"x.yaml", "scripted.py", "smoky.py"}


def test_a_sweep_of_which_nothing_runs_is_refused_before_it_begins(project, configure):
    configure("bad")
    run = project.start("sweep", "--json").ends_with(2)
    assert BAD_ROW in run.err and len(run.err.splitlines()) == 1 and not run.out
    assert_nothing_is_left(project)


def test_ctrl_c_ends_it(project, configure):
    configure("hangs")
    run = project.start("validate")
    run.wait_for((project.signs / "waits").exists, "the script")
    run.press_ctrl_c()
    assert run.ends_with(130).err == "Interrupted.\n"
    assert_nothing_is_left(project)


@pytest.mark.parametrize("command", ["validate", "sweep"])
def test_what_is_too_large_for_the_head_node_is_tried_on_a_worker(project, configure, command):
    configure("large")
    run = project.start_program([sys.executable, "-c", WITH_A_SMALL_HEAD, command, str(project.config)])
    said, refusal = run.ends_with(2).err.splitlines()
    assert said == "Trying 1 of 1 distinct settings on a worker" and BAD_ROW in refusal
    assert not list(project.folder.glob("sweeps/x/*"))
    assert (project.folder / "sweeps").exists() == (command == "sweep")

"""Ray and MLflow start while the driver imports and checks, and leave nothing if the sweep never runs."""

import contextlib
import gzip
import signal

import psutil
import pytest

from orchestrator.config.loader import load_config
from orchestrator.sweep.leftovers import clear_leftovers
from orchestrator.sweep.services import first_workers
from tests.end_to_end.support import wait_for

# Its import waits, and so holds the driver in its checks.
WAITING = "import pathlib, time\npathlib.Path(__file__).with_name('reached').touch()\ntime.sleep(1000)"


def titles(project):
    found = []
    for process in project.processes():
        with contextlib.suppress(psutil.Error):
            found.append(process.name())
    return found


def check_nothing_is_left(project):
    wait_for(lambda: not project.processes(), "every process to end")
    assert not list(project.folder.rglob("*mlflow*"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"training": {"learnig_rate": 1}}, "Did you mean learning_rate?"),
        ({"task": "missing:build"}, "no module named missing"),
    ],
)
def test_a_refused_sweep_leaves_no_process_and_no_store(project, config, message):
    project.write_scripted({}, **config)
    run = project.start("sweep").ends_with(2)
    assert message in run.err and "Traceback" not in run.err
    check_nothing_is_left(project)


@pytest.mark.parametrize("is_killed", [False, True])
def test_ray_starts_during_the_checks_and_ends_with_the_driver(project, is_killed):
    project.write_scripted({}, task="waiting:build")
    (project.folder / "waiting.py").write_text(WAITING)
    run = project.start("sweep")
    run.wait_for(lambda: (project.folder / "reached").exists() and "raylet" in titles(project), "Ray")
    config, sweeps = load_config(project.config, locations_only=True).config, project.folder / "sweeps" / "x"
    clear_leftovers(config)
    assert len(list(sweeps.iterdir())) == 1
    if is_killed:
        run.process.kill()
        run.ends_with(-signal.SIGKILL)
    else:
        run.press_ctrl_c()
        assert run.ends_with(128 + signal.SIGINT).err == "Interrupted.\n"
    check_nothing_is_left(project)
    clear_leftovers(config)
    assert not list(sweeps.iterdir())


LEAVES_FILES_OPEN = """
import gzip, os
LOG, PACKED = open(__file__ + ".log", "w"), gzip.open(__file__ + ".gz", "wt")
for file in (LOG, PACKED):
    file.write(os.environ["MLFLOW_DISABLE_TELEMETRY"])
"""


def test_a_users_module_gets_no_telemetry_and_loses_nothing_that_it_has_written(project):
    project.write_scripted({"x": [1, 2]}, search={"method": "own:Sampler"})
    (project.folder / "own.py").write_text(LEAVES_FILES_OPEN)
    assert "own has no Sampler" in project.start("sweep", cold=True).ends_with(2).err
    assert (project.folder / "own.py.log").read_text() == "true"
    assert gzip.decompress((project.folder / "own.py.gz").read_bytes()) == b"true"


def test_a_ray_that_cannot_start_is_reported(project):
    project.write_scripted({})
    run = project.start("sweep", RAY_TMPDIR=f"{project.root}/{'x' * 120}").ends_with(1)
    assert "Ray cannot start on this machine" in run.err and "AF_UNIX path length" in run.err
    check_nothing_is_left(project)


def test_no_more_workers_start_ahead_than_the_first_trials_use(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 6)
    assert first_workers({}) == 4
    assert first_workers({"resources.cpus": "2", "search.max_trials": "20"}) == 3
    assert first_workers({"search.max_trials": "1"}) == first_workers({"resources.cpus": "8"}) == 1
    assert first_workers({"resources.cpus": "many"}) == 4

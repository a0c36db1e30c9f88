"""Runs the real command, and real servers, in processes that the tests own."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from tests import preloaded

REPOSITORY = Path(__file__).parents[2]
WAIT_TIMEOUT = 400
# The tests' workers take turns in the range, so no port is given out twice.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN_PORTS = iter(range(20_000 + _WORKER, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
# Ray starts no idle workers and gathers no metrics, and other tests cannot starve its workers of CPU.
LEAN_RAY = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_worker_niceness": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
needs_isolation = pytest.mark.skipif(
    [name for name, stats in psutil.net_if_stats().items() if stats.isup] != ["lo"],
    reason="needs the network namespace of scripts/loopback",
)


def wait_for(condition, what):
    deadline = time.monotonic() + WAIT_TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.1)
    return result


def free_port():
    """Returns a port below those that the kernel hands out, as Ray could get one of those in the meantime."""
    for port in _OWN_PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("This worker has used all its ports.")


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for each in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Run:
    """Starts a program and keeps its output.

    With `cold`, it starts as a user's does, in a new interpreter and with Ray's defaults. Otherwise a Python
    program is forked with the libraries already imported.
    """

    def __init__(self, command, folder, environment, cold=True):
        self._out, self._err = (folder / f"{uuid.uuid4().hex}.{name}" for name in ("out", "err"))
        with self._out.open("w") as out, self._err.open("w") as err:
            if not cold and preloaded.can_fork(command):
                environment = LEAN_RAY | environment
                self.process = preloaded.ForkedProcess(command, folder, environment, self._out, self._err)
            else:
                self.process = subprocess.Popen(
                    command, cwd=folder, env=environment, stdout=out, stderr=err, start_new_session=True
                )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def summary(self):
        return json.loads(self.out)

    def ends_with(self, status):
        assert self.process.wait(WAIT_TIMEOUT) == status, self.err
        return self

    def wait_for(self, condition, what):
        wait_for(lambda: self.process.poll() is not None or condition(), what)
        assert self.process.poll() is None, self.err

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)


class Project:
    """Holds a user's folder with a config, and runs commands on it from another folder."""

    def __init__(self, root):
        self.root, self.folder, self.signs = root, root / "head" / "project", root / "signs"
        self.config = self.folder / "x.yaml"
        self.folder.mkdir(parents=True)
        self.signs.mkdir()
        self._ray_folder = tempfile.mkdtemp(prefix="ray")  # The sockets in it need a short path.
        self._runs = []
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "MLFLOW_"))
        }
        self.environment = inherited | {"RAY_TMPDIR": self._ray_folder, "PROJECT_MARK": uuid.uuid4().hex}
        self.environment |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}

    def write(self, **config):
        self.config.write_text(json.dumps(config, indent=1))

    def write_scripted(self, parameters, **config):
        shutil.copy(Path(__file__).with_name("scripted.py"), self.folder)
        defaults = {
            "task": "scripted:build",
            "model": {"signs": str(self.signs)},
            "training": {"batch_size": 16, "num_train_epochs": 3, "optim": "sgd", "learning_rate": 0.3},
            "metric": {"name": "recall@10", "goal": "maximize"},
            "recovery": {"checkpoint_seconds": 0, "max_restarts": 2},
        }
        self.write(parameters=parameters, **defaults | config)

    def start(self, name, *options, prefix=(), cold=False, **environment):
        command = [*prefix, sys.executable, "-m", "orchestrator", name, str(self.config), *options]
        return self.start_program(command, cold, **environment)

    def start_program(self, command, cold=False, **environment):
        self._runs.append(Run(command, self.root, self.environment | environment, cold))
        return self._runs[-1]

    def processes(self):
        """Returns every process that the project's commands have started, even an orphaned one."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_marked = process.environ().get("PROJECT_MARK") == self.environment["PROJECT_MARK"]
                if is_marked or preloaded.is_forked(process):
                    found.append(process)
        return found

    def close(self):
        for run in self._runs:
            if run.process.poll() is None:
                kill_tree(run.process)
        shutil.rmtree(self._ray_folder, ignore_errors=True)


class TrackingServer:
    def __init__(self, folder, database=None):
        self.database = database or f"sqlite:///{folder}/server.db"
        self.port = free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self._folder = folder
        self._run = None

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--port", str(self.port), "--workers", "1"]
        command += ["--backend-store-uri", self.database, "--serve-artifacts"]
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
        environment = os.environ | quiet | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self._run = Run(command, self._folder, environment, cold=False)
        return self

    def ready(self):
        self._run.wait_for(lambda: is_listening(self.port), "the MLflow server")
        return self

    def stop(self):
        if self._run is not None:
            kill_tree(self._run.process)
            self._run = None


def empty_database(uri):
    """Takes an MLflow database back to how it was made, while its server runs."""
    import sqlalchemy

    with sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).begin() as connection:
        for table in _tables(uri):
            if table.name == "experiments":
                connection.execute(table.delete().where(table.c.experiment_id != 0))
            elif table.name not in ("alembic_version", "workspaces"):
                connection.execute(table.delete())


@functools.cache
def _tables(uri):
    import sqlalchemy

    tables = sqlalchemy.MetaData()
    tables.reflect(sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool))
    return tables.sorted_tables[::-1]


class Records:
    """Reads a sweep's runs from MLflow."""

    def __init__(self, summary, uri=None):
        from mlflow import MlflowClient

        self.client = MlflowClient(uri or summary["mlflow"]["tracking_uri"])
        self.parent = self.client.get_run(summary["mlflow"]["run_id"])
        self.all = self.client.search_runs([summary["mlflow"]["experiment_id"]])
        children = [
            run for run in self.all if run.data.tags.get("mlflow.parentRunId") == self.parent.info.run_id
        ]
        self.children = {run.info.run_id: run for run in children}

    def of(self, trial):
        return self.children[trial["run_id"]]

    def history(self, trial, key):
        """Returns a metric's steps and values, in the order in which they were logged."""
        points = self.client.get_metric_history(trial["run_id"], key)
        return [
            (each.step, each.value) for each in sorted(points, key=lambda each: (each.timestamp, each.step))
        ]


def by(summary, key):
    return {trial["params"][key]: trial for trial in summary["trials"]}

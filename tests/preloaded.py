"""Starts Python programs by forking a server that has already imported the libraries.

The imports take longer than most of the commands under test. The product's own modules are not preloaded,
and a forked program has its own session, folder, environment and output, and exits as a new one does.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing

# Ray is not among them, because it reads its settings from the environment as it is imported.
LIBRARIES = [
    "datasets",
    "mlflow.cli",
    "mlflow.pyfunc",
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
    "optuna",
    "peft",
    "sklearn.metrics",
    "transformers.models.bert.modeling_bert",
    "transformers.pipelines",
    "transformers.trainer",
    "transformers.trainer_seq2seq",
]
# The libraries read these as they are imported, so a forked program cannot change them.
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
# The system shows the server's environment for every process that is forked from it, at any depth.
MARK = uuid.uuid4().hex


class ForkedProcess:
    """Runs `python -m MODULE ...` or `python -c CODE ...`, with the methods of a `subprocess.Popen`."""

    def __init__(self, command, folder, environment, out, err):
        self.args, self.returncode = list(map(str, command)), None
        self.pid = _ask(
            arguments=self.args[1:], folder=str(folder), environment=environment, out=str(out), err=str(err)
        )

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.05)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def can_fork(command):
    return sys.platform == "linux" and command[0] == sys.executable and command[1] in ("-m", "-c")


def wait_until_ready():
    """Waits for the server's imports, which the first forked program would otherwise wait for."""
    ForkedProcess([sys.executable, "-c", ""], ".", {}, os.devnull, os.devnull).wait()


def is_forked(process):
    """Tells whether a `psutil.Process` is a forked program, or a fork of one."""
    return process.environ().get("PRELOADED_MARK") == MARK and process.pid != _server().pid


@functools.cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-P", __file__],
        env=os.environ | SETTINGS | {"PRELOADED_MARK": MARK},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.kill)
    return server


def _ask(**request):
    server = _server()
    print(json.dumps(request), file=server.stdin, flush=True)
    answer = server.stdout.readline()
    assert answer, "the fork server has died"
    return json.loads(answer)


@functools.cache
def _migrated_store():
    """Fills the database in memory from which the product copies a new store, to spare forks the migrations.

    Commands that start cold still run them.
    """
    database = sqlite3.connect("file::memory:?cache=shared", uri=True)
    with tempfile.TemporaryDirectory() as folder:
        if (pid := os.fork()) == 0:  # The server keeps neither the product's modules nor a client's state.
            try:
                from orchestrator.tracking.connection import open_client

                open_client(f"sqlite:///{folder}/empty.db")
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        with closing(sqlite3.connect(f"{folder}/empty.db")) as empty:
            empty.backup(database)
    return database


def _serve():
    """Answers requests until its input closes. It returns only in a new fork, with that fork's request."""
    with open(os.dup(0)) as requests, open(os.dup(1), "w") as answers:  # noqa: PTH123
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        gc.disable()
        for name in LIBRARIES:
            importlib.import_module(name)
        # The first call compiles a thousand patterns.
        sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("bert")
        _migrated_store()
        gc.freeze()
        gc.enable()
        for request in map(json.loads, requests):
            if "poll" in request:
                pid, status = os.waitpid(request["poll"], os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if pid else None
            elif (answer := os.fork()) == 0:
                return request
            print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)


def _run(arguments, folder, environment, out, err):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    option, program, *rest = arguments
    sys.argv = [option, *rest]
    sys.path[:0] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    _run(**_serve())

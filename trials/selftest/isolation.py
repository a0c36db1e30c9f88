"""Runs each check in a new process and under a time limit, because a CUDA fault poisons a process.

A server imports the libraries once and forks the checks. Where its imports have started CUDA, which does not
survive a fork, it spawns them instead.
"""

import gc
import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trials.selftest.child import Child, ChildFailed
from trials.selftest.results import Result

IMPORT_SECONDS = 180
LOG_LINES = 15
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "USE_HUB_KERNELS": "NO",  # They are downloaded at the first step on a GPU.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # An import that asks for a GPU then does not start CUDA.
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",  # Some containers make fp32 mean TF32.
    "OMP_NUM_THREADS": "1",  # A trial has one CPU by default.
}
_PRELOADED = (
    "trials.selftest.training",
    "transformers.models.bert.modeling_bert",
    "transformers.models.qwen2.modeling_qwen2",
)
_CACHES = ("TMPDIR", "HF_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def caches_in(folder: Path) -> dict[str, str]:
    """Returns the variables that send the libraries' files to `folder`."""
    return dict.fromkeys(_CACHES, str(folder))


def failure(detail: str, advice: str, log: Path) -> Result:
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    return Result("failed", detail, advice, log="\n".join(lines[-LOG_LINES:]))


class Isolation:
    def __init__(self, folder: Path) -> None:
        self.method = "fork" if sys.platform == "linux" else "spawn"
        self._folder, self._log = folder, folder / "check.log"
        self._server: Child | None = None
        self._import_failure: Result | None = None

    def run(self, function: str, *args: Any, seconds: float, gpus: Sequence[str] | None, advice: str) -> Any:
        """Returns the value of `module:function`, or else a failed `Result` with the `advice`.

        The function sees only `gpus`, or with None, those that this process sees.
        """
        self._log.write_text("")
        if self._server is None and self._import_failure is None:
            self._start_server()
        if self._server is None:
            return self._import_failure
        environment = {} if gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        call = function, args, seconds, environment, self.method
        try:
            error, value = self._server.call(_run_in_child, *call, seconds=seconds + IMPORT_SECONDS)
        except ChildFailed as lost:
            self.close()
            error = str(lost)
        return failure(error, advice, self._log) if error else value

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None

    def _start_server(self) -> None:
        self._server = Child(ENVIRONMENT | caches_in(self._folder), "spawn")
        try:
            self._server.call(_prepare, self._log, _PRELOADED, seconds=IMPORT_SECONDS)
        except ChildFailed as error:
            self.close()
            advice = (
                "Install torch, transformers and accelerate there, in the versions that this project needs"
            )
            self._import_failure = failure(f"the libraries cannot be imported: {error}", advice, self._log)


def _prepare(log: Path, modules: Sequence[str]) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for output in (1, 2):
        os.dup2(descriptor, output)
    gc.disable()
    for name in modules:
        pkgutil.resolve_name(name)
    gc.freeze()  # Each out-of-memory error collects garbage, which need not walk the libraries.
    gc.enable()


def _run_in_child(
    function: str, args: Sequence[Any], seconds: float, environment: dict[str, str], method: str
) -> tuple[str, Any]:
    multiprocessing.set_start_method(method, force=True)  # A check starts its own children in the same way.
    with Child(environment) as child:
        try:
            return "", child.call(_call, function, args, seconds=seconds)
        except ChildFailed as error:
            return str(error), None


def _call(function: str, args: Sequence[Any]) -> Any:
    return pkgutil.resolve_name(function)(*args)

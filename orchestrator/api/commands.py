"""Holds what a command and the Python API both do. It imports little, since `--help` loads it.

These change the process for good, so the API calls them only in a process of its own.
"""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from orchestrator.signals import Interrupted, Signals
from trials.errors import InputError, SettingError
from trials.storage import StorageFailed
from trials.worker import private_cuda

if TYPE_CHECKING:
    from orchestrator.config.loader import ConfigSource, LoadedConfig
    from orchestrator.report.terminal import Terminal
    from orchestrator.sweep.function_task import FunctionTask

_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class Status(IntEnum):
    FAILURE = 1
    BAD_INPUT = 2
    NO_MODEL = 3
    ROWS_FAILED = 4
    LOCKED = 75


class Failed(Exception):
    """Ends a command with a message that the user can act on."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def running(next_step: str) -> Iterator[Signals]:
    """Sets the process up, and turns errors that the user can act on into `Failed`."""
    from orchestrator.ledger.sweep_dir import Locked

    gc.set_threshold(100_000)  # By default, collections take a third of the time of the imports below.
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    signals = Signals()
    signals.install()
    try:
        yield signals
    except Interrupted as interrupted:
        raise Failed(str(interrupted), interrupted.exit_status) from None
    except (InputError, Locked) as error:
        raise Failed(str(error), Status.LOCKED if isinstance(error, Locked) else Status.BAD_INPUT) from None
    except (StorageFailed, OSError) as error:
        message = f"{error}. What was saved is intact: put this right, and {next_step}"
        raise Failed(message, Status.FAILURE) from None


@contextmanager
def open_config(
    source: "ConfigSource", overrides: Sequence[str] | None, locations_only: bool = False
) -> Iterator["LoadedConfig"]:
    """Loads the config, and adds its file and line to any `SettingError` that the block raises."""
    from orchestrator.config.loader import load_config

    # It imports torch and transformers, which trials are forked from.
    with private_cuda.left_unstarted(), uncollected():
        loaded = load_config(source, overrides or (), locations_only)
    try:
        yield loaded
    except SettingError as error:
        raise loaded.error(error.key, error.problem) from error


@contextmanager
def uncollected() -> Iterator[None]:
    """Spares imports the garbage collector, since what they make stays alive."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def swept(
    source: "ConfigSource",
    overrides: Sequence[str],
    resume: bool,
    terminal: "Terminal",
    signals: Signals,
    function: "FunctionTask | None" = None,
    resume_option: str = "--resume",
) -> Iterator[dict[str, Any]]:
    """Runs or resumes a sweep. The block gets its summary without waiting for its services to end."""
    from orchestrator.notifying.notifier import notifying
    from orchestrator.sweep.services import started

    with (
        notifying("Sweep", source, overrides, terminal, signals) as notifier,
        started(source, overrides) as services,
        open_config(source, overrides) as loaded,
    ):
        notifier.on_loaded(loaded)
        services.start_fork_server()
        with uncollected():
            from orchestrator.sweep.driver import run_sweep
            from orchestrator.sweep.resume import sweep_to_resume, unseen_sweeps

        if warning := unseen_sweeps(loaded):
            terminal.warn(warning)
        resumed = sweep_to_resume(loaded) if resume else None
        if resume and resumed is None:
            terminal.say("There is no sweep to resume, so a new one starts.")
        if resumed:
            notifier.on_resuming(resumed)
        summary = run_sweep(loaded, terminal, signals, resumed, services=services, function=function)
        notifier.on_summary(summary, resume_option)
        yield summary


def exit_status(summary: dict[str, Any], signals: Signals) -> int:
    if summary["status"] == "interrupted":
        return 128 + signals.received if signals.received else Status.FAILURE
    return Status.NO_MODEL if summary["best"] is None else 0

"""Defines `run_sweep` and `load_sweep`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.api.arguments import Arguments, Config, read_arguments
from orchestrator.api.child import Request
from orchestrator.api.commands import Status
from orchestrator.api.display import callers_display
from orchestrator.api.errors import ConfigError, SweepError
from orchestrator.api.lookup import find_sweep
from orchestrator.api.pickling.tasks import function_task
from orchestrator.api.process import SweepProcess
from orchestrator.api.result import Sweep, read_sweep
from orchestrator.config.loader import load_config
from orchestrator.ledger.sweep_dir import SweepFolder
from trials.errors import InputError


def run_sweep(config: Config, overrides: Mapping[str, Any] | None = None, resume: bool = False) -> Sweep:
    """Runs a sweep in a process of its own, and returns it when it has ended.

    An exception in the calling thread, such as KeyboardInterrupt, stops the sweep so that it can be resumed,
    and is then raised again.

    Args:
        config: A config's path, or a dict with the same keys, whose paths start at the working folder.
            Its `task` may be a build function.
        overrides: Values by dotted key, as `--set` gives them.
        resume: Whether to continue the config's latest unfinished sweep.

    Returns:
        The sweep. Its `best` is None if no trial gave a model.

    Raises:
        ConfigError: The config or the data is bad, or the smoke test has failed.
        SweepError: Something else has stopped the sweep, or another process is running it.
    """
    given, display = read_arguments(config, overrides), callers_display()
    function = function_task(given.function) if given.function is not None else None
    process, sweep = SweepProcess(display), None
    try:
        process.run(Request(given.source, given.overrides, resume, function, display.has_table))
    finally:
        if process.answer.folder:
            sweep = _read(SweepFolder(Path(process.answer.folder)), given)
            display.finish(sweep)
    if sweep is not None and process.answer.status in (0, Status.NO_MODEL):
        return sweep
    if process.answer.status == Status.BAD_INPUT:
        raise ConfigError(process.answer.message)
    raise SweepError(str(process.answer.message), sweep)


def load_sweep(config: Config, sweep: str | None = None, overrides: Mapping[str, Any] | None = None) -> Sweep:
    """Reads a sweep that is running or has ended. It needs neither the data nor MLflow.

    Args:
        config: The path or the dict that the sweep was run with, or the sweep's own folder.
        sweep: An id that the command `history` lists. By default it is the config's latest sweep.
        overrides: Values by dotted key. Only `name` and `output_dir` say where to look.

    Raises:
        ConfigError: There is no such sweep, or it cannot be read.
    """
    given = read_arguments(config, overrides)
    folder = SweepFolder(given.source.path.resolve())
    try:
        if folder.has_records():
            if sweep not in (None, folder.id, folder.path.name):
                raise InputError(f"{folder.path} holds only {folder.id}. Give the config, to open {sweep!r}")
            return read_sweep(folder, None)
        loaded = load_config(given.source, given.overrides, locations_only=True)
        return _read(find_sweep(loaded, sweep), given)
    except (InputError, OSError) as error:
        raise ConfigError(str(error)) from None


def _read(folder: SweepFolder, given: Arguments) -> Sweep:
    return read_sweep(folder, None if given.source.text else given.source.path, given.overrides)

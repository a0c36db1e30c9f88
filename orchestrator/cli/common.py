"""Holds the options and the error handling that the commands share."""

import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.signals import Interrupted, Signals
from trials.errors import InputError, SettingError
from trials.storage import StorageFailed
from trials.worker import private_cuda

if TYPE_CHECKING:
    from orchestrator.config.loader import LoadedConfig
    from orchestrator.ledger.sweep_dir import SweepFolder
    from orchestrator.report.terminal import Terminal


def option(name: str, metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **more)


Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The sweep's YAML file.")]
Overrides = Annotated[list[str] | None, option("--set", "KEY=VALUE", "Override a config key. Repeatable.")]
AsJson = Annotated[bool, option("--json", None, "Print only one JSON object on standard output.")]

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


@contextmanager
def command(next_step: str = "go on with `sweep --resume`") -> Iterator[tuple["Terminal", Signals]]:
    """Sets up a command, and turns errors that the user can act on into a message and an exit status."""
    from orchestrator.ledger.sweep_dir import Locked
    from orchestrator.report.terminal import Terminal

    gc.set_threshold(100_000)  # By default, collections take a third of the time of the imports below.
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    terminal, signals = Terminal(), Signals()
    signals.install()
    try:
        yield terminal, signals
    except Interrupted as interrupted:
        terminal.say("Interrupted.")
        raise typer.Exit(interrupted.exit_status) from None
    except (InputError, Locked) as error:
        terminal.say(str(error))
        raise typer.Exit(Status.LOCKED if isinstance(error, Locked) else Status.BAD_INPUT) from None
    except (StorageFailed, OSError) as error:
        terminal.say(f"{error}. What was saved is intact: put this right, and {next_step}")
        raise typer.Exit(Status.FAILURE) from None


@contextmanager
def open_config(path: Path, overrides: Overrides, locations_only: bool = False) -> Iterator["LoadedConfig"]:
    """Loads the config, and adds its file and line to any `SettingError` that the block raises."""
    from orchestrator.config.loader import load_config

    # It imports torch and transformers, which trials are forked from.
    with private_cuda.left_unstarted(), uncollected():
        loaded = load_config(path, overrides or (), locations_only)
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


def latest_sweep(loaded: "LoadedConfig") -> "SweepFolder":
    from orchestrator.ledger.sweep_dir import SweepFolder

    output_dir, name = loaded.config.output_dir, loaded.config.name
    if folders := SweepFolder.newest_first(output_dir, name):
        return folders[0]
    raise InputError(f"{loaded.path}: there is no sweep in {output_dir / name} yet. Run `sweep` first")


def show(terminal: "Terminal", lines: Iterable[str], data: dict[str, Any], as_json: bool) -> None:
    """Prints a command's result. With `--json`, the lines go to standard error, and `data` is the result."""
    from orchestrator.ledger import summary

    (terminal.say if as_json else terminal.result)("\n".join(lines))
    if as_json:
        terminal.result(summary.as_json(data).rstrip())

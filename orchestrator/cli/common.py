"""The options, and the handling of errors, that the commands share."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from orchestrator.report.terminal import Terminal
    from orchestrator.signals import Signals

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The sweep's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the config. Repeatable."),
]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")
]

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
def command(going_on: str = "go on with `sweep --resume`") -> Iterator[tuple["Terminal", "Signals"]]:
    """Errors that the user can act on end the command with a message and their exit status."""
    from orchestrator.ledger.sweep_dir import Locked
    from orchestrator.report.terminal import Terminal
    from orchestrator.signals import Interrupted, Signals
    from trials.errors import InputError
    from trials.storage import StorageFailed

    gc.set_threshold(100_000)  # by default it takes a third of the time of the imports that follow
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
        terminal.say(f"{error}. What was saved is intact: put this right, and {going_on}")
        raise typer.Exit(Status.FAILURE) from None

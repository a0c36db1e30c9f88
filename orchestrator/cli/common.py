"""Holds the options and the error handling that the commands share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.api.commands import Failed, running
from orchestrator.api.commands import Status as Status
from orchestrator.api.commands import open_config as open_config
from orchestrator.signals import Signals

if TYPE_CHECKING:
    from orchestrator.report.terminal import Terminal


def option(name: str, metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **more)


Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The sweep's YAML file.")]
Overrides = Annotated[list[str] | None, option("--set", "KEY=VALUE", "Override a config key. Repeatable.")]
SweepId = Annotated[str | None, option("--sweep", "ID", "An id from `history`. By default the latest sweep.")]
AsJson = Annotated[bool, option("--json", None, "Print only one JSON object on standard output.")]


@contextmanager
def command(next_step: str = "go on with `sweep --resume`") -> Iterator[tuple["Terminal", Signals]]:
    """Sets up a command, and turns errors that the user can act on into a message and an exit status."""
    from orchestrator.report.terminal import Terminal

    terminal = Terminal()
    try:
        with running(next_step) as signals:
            yield terminal, signals
    except Failed as failed:
        terminal.say(str(failed))
        raise typer.Exit(failed.status) from None


def show(terminal: "Terminal", lines: Iterable[str], data: dict[str, Any], as_json: bool) -> None:
    """Prints a command's result. With `--json`, the lines go to standard error, and `data` is the result."""
    from orchestrator.ledger import summary

    (terminal.say if as_json else terminal.result)("\n".join(lines))
    if as_json:
        terminal.result(summary.as_json(data).rstrip())

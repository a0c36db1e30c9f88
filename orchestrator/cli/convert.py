"""Defines `convert`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.common import command


def convert(file: Annotated[Path, typer.Argument(metavar="FILE", help="A W&B sweep file.")]) -> None:
    """Print a W&B sweep file as a config, and list what differs."""
    with command(next_step="run it again") as (terminal, _):
        from orchestrator.converting import conversion

        converted = conversion.convert(file)
        terminal.result(converted.text)
        for note in converted.notes:
            terminal.warn(note)

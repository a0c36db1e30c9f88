"""Writes the commands that the user is told to run next."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.config.uris import without_secrets

PROGRAM = "python -m orchestrator"


def command_line(command: str, config: Path | str, overrides: Sequence[str], *more: str) -> str:
    return f"{PROGRAM} {shlex.join([command, str(config), *_flags_to_find_it(overrides), *more])}"


def _flags_to_find_it(overrides: Sequence[str]) -> Iterator[str]:
    """Yields only the overrides that say where a sweep is, since any other may hold a secret."""
    for key, _, value in (each.partition("=") for each in overrides):
        if key.strip().partition(".")[0] in ("name", "output_dir", "mlflow"):
            yield from ("--set", f"{key}={without_secrets(value, key.strip())}")

"""Holds the helpers that tests in several folders share."""

import subprocess
import sys
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("stored")


def command(*arguments, python=()):
    line = [sys.executable, *python, "-m", "orchestrator", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True)


def each_sample(name):
    return pytest.mark.parametrize(
        "stored", sorted(STORED.glob(f"*/{name}")), ids=lambda path: path.parent.name
    )

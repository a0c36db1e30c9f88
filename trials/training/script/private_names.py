"""Wraps the private names of Python, transformers and datasets that running a script needs."""

import argparse
import sys
from types import CodeType
from typing import Any


def actions_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return parser._actions


def direct_caller() -> CodeType:
    """Returns the code that has called the calling function."""
    return sys._getframe(2).f_code


def set_batch_size(trainer: Any, size: int) -> None:
    """Changes the batch size of a Trainer that is built already."""
    trainer.args.per_device_train_batch_size = trainer._train_batch_size = size


def fingerprint_of(data: Any) -> str | None:
    """Returns what tells whether two data sets of the `datasets` library were made alike."""
    return getattr(data, "_fingerprint", None)

"""Wraps the private names of Python, transformers and Fire that running a script needs."""

import argparse
import sys
import traceback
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


def left_by_fire() -> list[str]:
    """Returns the words that Fire has found no parameter for. It objects only after the function returns."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    calls = (each for each in frames if each.f_globals.get("__name__") == "fire.core")
    call = next((each for each in calls if each.f_code.co_name == "_CallAndUpdateTrace"), None)
    return [] if call is None else call.f_locals.get("remaining_args", [])

"""Finds out which code has called a function that the sandbox watches."""

import shutil
import sys
from pathlib import Path
from types import CodeType

import trials

_PASSES_ON = (f"{Path(trials.__file__).parent}/", "<frozen os>", "<frozen _collections_abc>", shutil.__file__)


def caller() -> CodeType:
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PASSES_ON) or frame.f_code.co_name == "_scandir"
    ):
        frame = frame.f_back
    return frame.f_code


def is_matching_a_wildcard() -> bool:
    """Returns whether a folder is scanned for a part of a glob that follows links, as `*.csv` does."""
    code = caller()
    return (Path(code.co_filename).name, code.co_name) in (
        ("glob.py", "_iterdir"),
        ("pathlib.py", "_select_from"),
    )

"""Turns raw cells into texts, labels and lists, the same from any format."""

import ast
import json
import math
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from trials.data.errors import CellError, NoLabel, excerpt
from trials.tasks import MULTI_LABEL_TASK

ONE_LABEL = f"For several labels a row, set task to {MULTI_LABEL_TASK}."
LIST_ITEM = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d++"""
# NumPy prints lists without commas, and `Dataset.to_csv` writes them so.
PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{LIST_ITEM})\s*+,?\s*+)*+\]")
MEANT_AS_LIST = re.compile(r"""\[['"]\w|\[\S+, .*\]$""", re.DOTALL)


def as_text(cell: Any) -> str:
    """Returns the cell's text, with one form of line end and of accent. A missing value is empty."""
    text = cell if isinstance(cell, str) else _spelled(cell)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise CellError(f"holds half a character, {text[error.start]!r}. Remove it.") from error
    return unicodedata.normalize("NFC", text)


def as_label(cell: Any, class_names: list[str] | None) -> str:
    if class_names and isinstance(cell, int):
        if cell < 0:
            raise NoLabel(cell)
        if cell >= len(class_names):
            raise CellError(f"is {cell}, which stands for no label. Label the row, or delete it.")
        cell = class_names[cell]
    if isinstance(cell, list | tuple | np.ndarray):
        raise CellError(f"holds a list, {excerpt(cell)}, where one label belongs. {ONE_LABEL}")
    label = as_text(cell).strip()
    if not label:
        raise CellError("has an empty label. Label the row, or delete it.")
    return label


def as_list(cell: Any) -> list[Any]:
    """Returns the items of a list, of a list written in JSON or Python, or of a text split at spaces."""
    if isinstance(cell, list | tuple | np.ndarray):
        return list(cell)
    text = as_text(cell).strip()
    if not text.startswith("["):
        return text.split()
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if PRINTED_LIST.fullmatch(text):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in re.findall(LIST_ITEM, text)]
    elif not MEANT_AS_LIST.match(text):
        return text.split()
    raise CellError(f"holds a broken list, {excerpt(text)}. Write it as JSON, or with spaces between items.")


def _spelled(cell: Any) -> str:
    if isinstance(cell, np.generic):
        cell = cell.item()
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if isinstance(cell, int | float | Decimal):
        return str(cell)
    if isinstance(cell, bytes):  # Parquet from some databases leaves its texts unmarked.
        try:
            return cell.decode()
        except UnicodeDecodeError as error:
            raise CellError("holds bytes that are not UTF-8 text.") from error
    raise CellError(f"holds a {type(cell).__name__}, {excerpt(cell)}, where one text or label belongs.")

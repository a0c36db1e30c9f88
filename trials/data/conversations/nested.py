"""Reads nested lists and objects as plain JSON values, from any format."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from trials.data.cells import as_text
from trials.data.errors import CellError, excerpt

STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# NumPy prints a list without commas, and one inside it as array([...], dtype=object).
NUMPY_MARKS = re.compile(rf"({STRING})|(\}}\s+(?=\{{))|array(?=\()|,\s*dtype=[\w<']+")


def is_missing(cell: Any) -> bool:
    return not isinstance(cell, Mapping | list | tuple | np.ndarray) and not as_text(cell).strip()


def plain(value: Any) -> Any:
    """Returns a value without its null fields, since Arrow gives each object the fields of all the others."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): kept for key, item in value.items() if (kept := plain(item)) is not None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Decimal | float):
        return None if math.isnan(value) else float(value)
    if value is None or isinstance(value, int):
        return value
    return as_text(value if isinstance(value, str | bytes) else str(value))


def parsed(text: str) -> Any:
    """Returns the value of a text, as JSON, Python or NumPy wrote it."""
    with suppress(ValueError, RecursionError):
        return plain(json.loads(text, strict=False))
    python = NUMPY_MARKS.sub(lambda found: found[1] or ("}," if found[2] else ""), text.strip())
    # Python warns of an unknown escape.
    with (
        suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return plain(ast.literal_eval(python))
    raise CellError(f"holds a broken list or object, {excerpt(text)}. Write it as JSON.")

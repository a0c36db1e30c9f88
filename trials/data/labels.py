"""Collects the classes or tags of the training data, and puts them in order."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from trials.data.cells import as_text
from trials.data.errors import CellError, excerpt
from trials.errors import suggestion

NUMBER = re.compile(r"[+-]?\d+(?:\.\d+)?")


class Labels:
    def __init__(self) -> None:
        self.first_places: dict[str, str] = {}  # where each label first occurs in the training rows
        self._declared: dict[str, None] = {}

    def declare(self, names: Iterable[str]) -> None:
        """Takes a ClassLabel's names, which keep their order even if no training row has them."""
        self._declared = dict.fromkeys(as_text(name).strip() for name in names)

    def check(self, label: str) -> None:
        if label not in self.first_places and label not in self._declared:
            raise CellError(
                f"has the label {excerpt(label)}, which the training data lacks. "
                f"Correct it, or add training rows for it. {suggestion(label, self.names())}"
            )

    def names(self) -> list[str]:
        return [*self._declared, *sorted(self.first_places.keys() - self._declared, key=_order)]

    def lookalike_warnings(self) -> Iterator[str]:
        """Yields a warning if two labels differ only as slips of typing or export do."""
        spellings: dict[str, str] = {}
        firsts = ((label, spellings.setdefault(_normalized(label), label)) for label in self.first_places)
        if pairs := [(label, first) for label, first in firsts if label != first]:
            label, first = pairs[0]
            more = f" There are {len(pairs)} such pairs." if len(pairs) > 1 else ""
            yield (
                f"{self.first_places[label]}: the label {excerpt(label)} looks like {excerpt(first)} "
                f"({self.first_places[first]}), but counts as another. "
                f"If they are one, spell them alike.{more}"
            )


def _order(label: str) -> tuple[bool, float, str]:
    is_number = NUMBER.fullmatch(label)
    return not is_number, float(label) if is_number else 0, label


def _normalized(label: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"\.0*$", "", plain)

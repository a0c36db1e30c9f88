"""Collects the classes or tags of the training data, and puts them in order."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from trials.data.cells import as_text
from trials.data.errors import CellError, NoLabel, excerpt
from trials.data.labels.unlabelled import is_mark
from trials.errors import SettingError, suggestion

NUMBER = re.compile(r"[+-]?\d+(?:\.\d+)?")


class Labels:
    def __init__(self, given: Sequence[str] | None) -> None:
        """`given` is `data.labels`. With it, the data can have no others."""
        self.are_given = bool(given)
        self.counts: Counter[str] = Counter()
        self.first_places: dict[str, str] = {}  # where each label first occurs in the training rows
        self._declared = _cleaned(given or ())
        if len(self._declared) < len(given or ()):
            raise SettingError("data.labels", "a label is listed twice. List each once")
        # Where names are numbers, a number in the data cannot also be an id.
        self._by_id = [] if any(map(NUMBER.fullmatch, self._declared)) else list(self._declared)

    def declare(self, names: Iterable[str]) -> None:
        """Takes a ClassLabel's names, which keep their order even if no training row has them."""
        if not self.are_given:
            self._declared = _cleaned(names)

    def named(self, label: str) -> str:
        """Returns the one of `data.labels` that a label is, or is the id of."""
        if not self.are_given or label in self._declared:
            return label
        plain = re.sub(r"(?<=[0-9])\.0+$", "", label)  # pandas writes ids so once one is missing.
        if plain in self._declared:
            return plain
        if is_mark(label):
            raise NoLabel(label)
        if not (self._by_id and re.fullmatch(r"[0-9]{1,9}", plain)):
            hint = suggestion(label, self._declared)
            raise CellError(f"has the label {excerpt(label)}, which data.labels lacks. {hint}")
        if int(plain) >= len(self._by_id):
            raise CellError(f"has the id {plain}, but data.labels names only 0 to {len(self._by_id) - 1}.")
        return self._by_id[int(plain)]

    def add(self, label: str, place: str) -> None:
        self.first_places.setdefault(label, place)
        self.counts[label] += 1

    def check(self, label: str) -> None:
        if label not in self.first_places and label not in self._declared:
            if is_mark(label):
                raise CellError(
                    f"has the label {excerpt(label)}, which the training data lacks. If it stands for no "
                    "label, list the true ones in data.labels, and its rows are left out."
                )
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


def _cleaned(names: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys(as_text(name).strip() for name in names)


def _order(label: str) -> tuple[bool, float, str]:
    is_number = NUMBER.fullmatch(label)
    return not is_number, float(label) if is_number else 0, label


def _normalized(label: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"\.0*$", "", plain)

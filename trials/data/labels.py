"""The classes or tags of the training data, and their order."""

import re
import unicodedata
from collections.abc import Iterable

from trials.data.cells import as_text
from trials.data.errors import CellError, excerpt
from trials.errors import suggestion

NUMBER = re.compile(r"[+-]?\d+(?:\.\d+)?")


class Labels:
    """Numbers labels as they come, since their final order is known only after the last training row."""

    def __init__(self) -> None:
        self.first_places: dict[str, str] = {}  # of the labels that some training row has
        self._declared: list[str] = []
        self._provisional_ids: dict[str, int] = {}

    def declare(self, names: Iterable[str]) -> None:
        """Takes a ClassLabel's names, which keep their order even if no training row has them."""
        self._declared = list(dict.fromkeys(as_text(name).strip() for name in names))
        self._provisional_ids = {name: index for index, name in enumerate(self._declared)}

    def learn(self, label: str, place: str) -> None:
        if label not in self.first_places:
            self.first_places[label] = place
            self._provisional_ids.setdefault(label, len(self._provisional_ids))

    def check(self, label: str) -> None:
        if label not in self._provisional_ids:
            raise CellError(
                f"has the label {excerpt(label)}, which the training data lacks. "
                f"Correct it, or add training rows for it. {suggestion(label, self.names())}"
            )

    def provisional_id(self, label: str) -> int:
        return self._provisional_ids[label]

    def names(self) -> list[str]:
        return self._declared + sorted(self._provisional_ids.keys() - self._declared, key=_order)

    def final_ids(self) -> list[int]:
        """The final id for each provisional one."""
        final = {name: index for index, name in enumerate(self.names())}
        return [final[name] for name in self._provisional_ids]

    def lookalike_warnings(self) -> list[str]:
        """A warning if two labels differ only as slips of typing or export do."""
        by_look: dict[str, str] = {}
        pairs = [(label, by_look.setdefault(_look(label), label)) for label in self.first_places]
        pairs = [(label, earlier) for label, earlier in pairs if label != earlier]
        if not pairs:
            return []
        label, earlier = pairs[0]
        more = f" There are {len(pairs)} such pairs." if len(pairs) > 1 else ""
        return [
            f"{self.first_places[label]}: the label {excerpt(label)} looks like {excerpt(earlier)} "
            f"({self.first_places[earlier]}), but counts as another. If they are one, spell them alike.{more}"
        ]


def _order(label: str) -> tuple[bool, float, str]:
    is_number = NUMBER.fullmatch(label)
    return not is_number, float(label) if is_number else 0, label


def _look(label: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"\.0*$", "", plain)

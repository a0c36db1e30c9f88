"""Finds which columns of a file make up its conversations."""

from collections.abc import Mapping, Sequence

from trials.data.columns import ColumnFinder
from trials.data.errors import excerpt
from trials.errors import SettingError
from trials.spec import Role

KINDS = ("conversation", "prompt", "reply")
WHOLE = ("messages", "conversations")
ANSWERS = ("completion", "output")
PAIR = ("chosen", "rejected")
ALPACA = (Role("instruction", "text"), Role("input", "text", False), Role("history", "text", False))
EXTRAS = (Role("system", "text", False), Role("tools", "text", False))

Layout = tuple[Role, ...]
_WHOLE: list[Layout] = [(Role(name, "conversation"),) for name in WHOLE]
_PROMPTS: list[Layout] = [(Role("prompt", "prompt"),), ALPACA]
_PAIR = tuple(Role(name, "reply") for name in PAIR)
# Each list is in order of precedence, under the kinds of the roles that it fills.
_LAYOUTS: dict[tuple[str, ...], list[Layout]] = {
    ("conversation",): _WHOLE + [(*prompt, Role(name, "reply")) for prompt in _PROMPTS for name in ANSWERS],
    ("prompt", "reply", "reply"): [(*prompt, *_PAIR) for prompt in (*_PROMPTS, ())],
    ("prompt",): [*_WHOLE, *_PROMPTS, _PAIR, (Role("text", "prompt"),)],
}


def has_turns(roles: Sequence[Role]) -> bool:
    return any(role.kind in KINDS for role in roles)


def layouts(roles: Sequence[Role]) -> list[Layout]:
    """Returns each set of columns from which the roles can be read."""
    if not has_turns(roles):
        return [tuple(roles)]
    return [(*layout, *EXTRAS) for layout in _LAYOUTS[tuple(role.kind for role in roles)]]


def column_roles(roles: Sequence[Role]) -> list[str]:
    """Returns the names that `data.columns` may map."""
    return list(dict.fromkeys(role.name for layout in layouts(roles) for role in layout))


class LayoutFinder(ColumnFinder):
    """Takes the first layout that a header has, of those that hold every mapped role."""

    rows_may_differ = True

    def __init__(self, options: Sequence[Layout], mapped: Mapping[str, str], has_header: bool = True) -> None:
        options = [each for each in options if mapped.keys() <= {role.name for role in each}]
        if not options:
            raise SettingError(
                "data.columns", f"{' and '.join(mapped)} are not of one layout. Give the columns of only one"
            )
        self._finders = [self.finder_of(layout, mapped) for layout in options]
        super().__init__(options[0], mapped, has_header)
        self.roles = {role.name: role for layout in options for role in layout}

    def finder_of(self, layout: Layout, mapped: Mapping[str, str]) -> ColumnFinder:
        return ColumnFinder(layout, mapped)

    def count_missing(self, header: Sequence[str]) -> int:
        return min(finder.count_missing(header) for finder in self._finders)

    def find(self, header: Sequence[str], place: str) -> dict[str, str]:
        def rank(finder: ColumnFinder) -> tuple[bool, int]:
            missing = finder.count_missing(header)
            return (True, missing - len(finder.needed)) if missing else (False, 0)

        nearest = min(self._finders, key=rank)
        if not self.mapped and nearest.count_missing(header) == len(nearest.needed):
            sets = dict.fromkeys(" and ".join(finder.needed) for finder in self._finders)
            raise SettingError(
                "data.columns",
                f"{place}: the columns are {excerpt(list(header))}, but it needs one of: {'; '.join(sets)}. "
                f"{self.how_to_map()}",
            )
        return nearest.find(header, place)

    def how_to_map(self) -> str:
        return "Name yours in data.columns, as in {prompt: question}."

    def by_position(self, row: Sequence[str], place: str, usual: Mapping[str, str]) -> dict[str, str]:
        nearest = min(self._finders, key=lambda finder: len(set(finder.needed) - self.mapped.keys()))
        return nearest.by_position(row, place, usual)

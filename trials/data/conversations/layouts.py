"""Finds which columns of a file make up its conversations."""

from collections.abc import Mapping, Sequence

from trials.data.columns import ColumnFinder, folded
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
_MESSAGES, _SHAREGPT = ((Role(name, "conversation"),) for name in WHOLE)
_PROMPT, _TEXT = (Role("prompt", "prompt"),), (Role("text", "prompt"),)
_COMPLETION, _OUTPUT = ((Role(name, "reply"),) for name in ANSWERS)
_PAIR = tuple(Role(name, "reply") for name in PAIR)
# Some Alpaca files also have a `prompt`, which is the whole row in a template, answer and all.
_ANSWERED: list[Layout] = [_MESSAGES, _SHAREGPT, _PROMPT + _COMPLETION, ALPACA + _OUTPUT]
# Each list is in order of precedence, under the kinds of the roles that it fills.
_LAYOUTS: dict[tuple[str, ...], list[Layout]] = {
    ("conversation",): [*_ANSWERED, _PROMPT + _OUTPUT, ALPACA + _COMPLETION],
    ("prompt", "reply", "reply"): [_PROMPT + _PAIR, ALPACA + _PAIR, _SHAREGPT + _PAIR, _PAIR],
    ("prompt",): [*_ANSWERED, _PROMPT + _PAIR, _PROMPT, ALPACA, _PAIR, _TEXT],
}
# Published sets keep a part of the prompt under these names. Each maps to the role that would read it.
_PROMPT_PARTS = {"input": "input", "context": "input", "system_prompt": "system", "functions": "tools"}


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
    finder_class = ColumnFinder  # Its advice is given for a column that is missing.

    def __init__(self, options: Sequence[Layout], mapped: Mapping[str, str], has_header: bool = True) -> None:
        self._layouts = [each for each in options if mapped.keys() <= {role.name for role in each}]
        if not self._layouts:
            problem = f"{' and '.join(mapped)} are not of one layout. Give the columns of only one"
            raise SettingError("data.columns", problem)
        self._numbered = min(self._finders_of(mapped), key=lambda each: len(each.needed))
        super().__init__(list(self._numbered.roles.values()), mapped, has_header)
        self.roles = {role.name: role for layout in self._layouts for role in layout}
        self.warnings: dict[str, str] = {}  # by column

    def count_missing(self, header: Sequence[str]) -> int:
        return self._nearest(header).count_missing(header)

    def find(self, header: Sequence[str], place: str) -> dict[str, str]:
        nearest = self._nearest(header)
        if not self.mapped and nearest.count_missing(header) == len(nearest.needed):
            usual = ", ".join(dict.fromkeys(layout[0].name for layout in self._layouts))
            raise SettingError(
                "data.columns",
                f"{place}: none of {excerpt(list(header))} is a column that can be read, such as "
                f"{usual}. {self.how_to_map()}",
            )
        found = nearest.find(header, place)
        self._note_unread(header, found, place)
        return found

    def by_position(self, row: Sequence[str], place: str, usual: Mapping[str, str]) -> dict[str, str]:
        return self._numbered.by_position(row, place, usual)

    def how_to_map(self) -> str:
        return "Name yours in data.columns, as in {prompt: question}."

    def _note_unread(self, header: Sequence[str], found: Mapping[str, str], place: str) -> None:
        for name in header:
            role = _PROMPT_PARTS.get(folded(name))
            if not role or role in found or name in found.values():
                continue
            if role != "input" or "instruction" in found:
                fix = f"set data.columns.{role}: {name}"
            elif "prompt" in found:
                fix = f"map instruction: {found['prompt']} in place of prompt, and {role}: {name}"
            else:
                continue  # Whole conversations were made from it.
            problem = f"column {name!r} is not read. If it is part of the prompt, {fix}."
            self.warnings.setdefault(name, f"{place}: {problem}")

    def _finders(self, header: Sequence[str]) -> list[ColumnFinder]:
        return self._finders_of(self.mapped)

    def _finders_of(self, mapped: Mapping[str, str]) -> list[ColumnFinder]:
        return [self.finder_class(layout, mapped) for layout in self._layouts]

    def _nearest(self, header: Sequence[str]) -> ColumnFinder:
        def rank(finder: ColumnFinder) -> tuple[bool, int, int]:
            missing = finder.count_missing(header)
            return (True, missing - len(finder.needed), missing) if missing else (False, 0, 0)

        return min(self._finders(header), key=rank)


class PromptFinder(LayoutFinder):
    """Finds the prompts to answer. A column goes by the name that it had in training, or else by its role."""

    def __init__(
        self, trained: Mapping[str, str], mapped: Mapping[str, str] | None = None, has_header: bool = True
    ) -> None:
        super().__init__(layouts([Role("messages", "prompt")]), mapped or {}, has_header)
        taken = set(map(folded, self.mapped.values()))
        self._trained = {role: name for role, name in trained.items() if folded(name) not in taken}

    def _finders(self, header: Sequence[str]) -> list[ColumnFinder]:
        names = set(map(folded, header))
        present = {role: name for role, name in self._trained.items() if folded(name) in names}
        was_in_parts = bool(self._trained.keys() - {*WHOLE, *(role.name for role in EXTRAS)})

        def rank(finder: ColumnFinder) -> tuple[bool, bool]:
            first = finder.needed[0]
            return first not in present or first in PAIR, was_in_parts and first in WHOLE

        # Only a layout's own roles take a column from its other roles.
        namings = (
            {role.name: present[role.name] for role in each if role.name in present} for each in self._layouts
        )
        paired = zip(self._layouts, namings, strict=True)
        return sorted(
            (self.finder_class(each, {**naming, **self.mapped}) for each, naming in paired), key=rank
        )

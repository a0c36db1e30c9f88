"""Checks a table's conversations or pairs of replies, and gives them as JSON text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trials.data.conversations.layouts import PAIR
from trials.data.conversations.messages import as_json, is_empty
from trials.data.conversations.turns import (
    Cells,
    TurnError,
    conversation,
    drops_prompt,
    first_role,
    preference,
)
from trials.data.table import Table
from trials.spec import Role
from trials.tasks.tokenization.turns import Message

MAX_SHARE_LEFT_OUT = 0.1


@dataclass(frozen=True)
class Doubt:
    problem: str
    is_left_out: bool = False
    may_be_in_all: bool = False

    def is_too_common(self, count: int, total: int) -> bool:
        if count == total:
            return not self.may_be_in_all
        return self.is_left_out and count > max(1, total * MAX_SHARE_LEFT_OUT)


def conversation_rows(table: Table, roles: Sequence[Role], warnings: list[str]) -> Iterator[list[str]]:
    counts: Counter[Doubt] = Counter()
    first_places: dict[Doubt, str] = {}
    total = 0
    for place, cells in table.rows():
        by_role = table.by_role(cells)
        try:
            row = [conversation(by_role)] if len(roles) == 1 else list(preference(by_role))
        except TurnError as error:
            raise table.origin.error(f"column {table.columns[error.role]!r} {error}", place) from None
        total += 1
        for doubt in _doubts(row, by_role, table):
            counts[doubt] += 1
            first_places.setdefault(doubt, place)
        if row[0]:
            yield [as_json(turns) for turns in row]
    if not total:
        raise table.origin.error("there are no rows.")
    for doubt, count in counts.items():
        place, problem = first_places[doubt], f"{doubt.problem} in {count:,} of {total:,} rows, first here."
        if doubt.is_too_common(count, total):
            fix = "Correct or delete those rows, or set data.columns to the right columns."
            raise table.origin.error(f"{problem} {fix}", place)
        warnings.append(f"{place}: {problem} They are {'left out' if doubt.is_left_out else 'kept'}.")


def _doubts(row: list[list[Message]], cells: Cells, table: Table) -> Iterator[Doubt]:
    turns, *replies = row
    if not turns:
        yield Doubt("there is no assistant turn to learn", is_left_out=True)
        return
    if all(is_empty(turn) for turn in turns if turn["role"] != "assistant"):
        yield Doubt("the prompt is empty")
    elif any(is_empty(turn) for turn in turns if turn["role"] in ("user", "assistant")):
        yield Doubt("a turn is empty", may_be_in_all=True)
    if (asked := first_role(cells, ("prompt", "instruction"))) and drops_prompt(cells, turns):
        problem = f"column {table.columns[asked]!r} is not read, as the reply has a prompt of its own,"
        yield Doubt(problem, may_be_in_all=True)
    if replies and replies[0] == replies[1]:
        yield Doubt("the two replies are equal, and so teach nothing,")
    for role, reply in zip(PAIR, replies, strict=False):
        if all(map(is_empty, reply)):
            yield Doubt(f"column {table.columns[role]!r} is empty")

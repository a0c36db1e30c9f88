"""Checks a table's conversations or pairs of replies, and gives them as JSON text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from trials.data.conversations.layouts import ANSWERS, PAIR, WHOLE
from trials.data.conversations.messages import Message, as_json, is_empty
from trials.data.conversations.turns import Cells, TurnError, conversation, first_role, preference
from trials.data.table import Table
from trials.spec import Role

MAX_SHARE_LEFT_OUT = 0.1
NOTHING_TO_LEARN = "there is no assistant turn to learn"
NO_QUESTION = "the prompt is empty"


def conversation_rows(table: Table, roles: Sequence[Role], warnings: list[str]) -> Iterator[list[str]]:
    counts: Counter[str] = Counter()
    first_places: dict[str, str] = {}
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
        problem = f"{doubt} in {count:,} of {total:,} rows, first here."
        is_left_out = doubt.endswith(NOTHING_TO_LEARN)
        if count == total or (is_left_out and count > max(1, total * MAX_SHARE_LEFT_OUT)):
            fix = "Correct or delete those rows, or set data.columns to the right columns."
            raise table.origin.error(f"{problem} {fix}", first_places[doubt])
        warnings.append(f"{first_places[doubt]}: {problem} They are {'left out' if is_left_out else 'kept'}.")


def _doubts(row: list[list[Message]], cells: Cells, table: Table) -> Iterator[str]:
    turns, *replies = row
    if not turns:
        column = table.columns[first_role(cells, (*WHOLE, *ANSWERS)) or ""]
        yield f"in column {column!r}, {NOTHING_TO_LEARN}"
        return
    if all(is_empty(turn) for turn in turns if turn["role"] != "assistant"):
        yield NO_QUESTION
    if replies and replies[0] == replies[1]:
        yield "the two replies are equal, and so teach nothing,"
    for role, reply in zip(PAIR, replies, strict=False):
        if all(map(is_empty, reply)):
            yield f"column {table.columns[role]!r} is empty"

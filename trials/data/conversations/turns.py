"""Joins the cells of one row into a conversation, a prompt, or a prompt with two replies."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from trials.data.cells import as_text
from trials.data.conversations.layouts import ANSWERS, PAIR, WHOLE
from trials.data.conversations.messages import as_messages, as_tools, is_empty
from trials.data.conversations.nested import is_missing, parsed, plain
from trials.data.errors import CellError, excerpt
from trials.tasks.tokenization.turns import Message, is_learned

Cells = Mapping[str, Any]  # by the role of each column
Read = TypeVar("Read")


class TurnError(CellError):
    """Says what is wrong with the cell of one role."""

    def __init__(self, role: str, problem: str) -> None:
        super().__init__(problem)
        self.role = role


def conversation(cells: Cells) -> list[Message]:
    """Returns the turns up to the last one that is learned, or none if the row has nothing to learn."""
    if whole := first_role(cells, WHOLE):
        turns = _read(cells, whole, as_messages)
    else:
        answer = first_role(cells, ANSWERS)
        asked = [turn | {"weight": 0} if is_learned(turn) else turn for turn in _asked(cells)]
        turns = _answered(asked, _read(cells, answer, as_messages, "assistant") if answer else [])
    last = max((at for at, turn in enumerate(turns) if is_learned(turn) and not is_empty(turn)), default=-1)
    if last < 0:
        return []
    return _completed(cells, turns[: last + 1])


def preference(cells: Cells) -> tuple[list[Message], list[Message], list[Message]]:
    """Returns the turns that two conversations share, and each one's answering turns."""
    asked = _asked(cells)
    chosen, rejected = (_answered(asked, _read(cells, role, as_messages, "assistant")) for role in PAIR)
    for role, turns in zip(PAIR, (chosen, rejected), strict=True):
        if not any(turn["role"] == "assistant" for turn in turns[len(asked) :]):
            raise TurnError(role, "has no assistant turn. Add the answer, or delete the row.")
    chosen, rejected, start = _to_last_answer(chosen), _to_last_answer(rejected), None
    for at, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        are_answers, are_same = one["role"] == other["role"] == "assistant", _same([one], [other])
        start = at if are_answers else start if are_same else None
        if not are_same:
            break
    if start is None:
        raise TurnError(PAIR[1], "answers another prompt than the chosen reply. Give both the same one.")
    if not start:
        fix = "Set data.columns.prompt to its column, or write both replies as whole lists of messages."
        raise TurnError(PAIR[0], f"has no prompt before its answer. {fix}")
    return _completed(cells, chosen[:start]), chosen[start:], rejected[start:]


def prompt(cells: Cells) -> list[Message]:
    """Returns the turns to answer. A row of training data loses its answer."""
    # A table of several layouts has nulls in the columns of the others.
    cells = {role: cell for role, cell in cells.items() if cell is not None} or cells
    if whole := first_role(cells, WHOLE):
        turns = _read(cells, whole, as_messages, "user")
    elif cells.keys() >= set(PAIR):
        return preference(cells)[0]
    else:
        turns = _asked(cells)
    turns = turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns
    if not turns:
        role = first_role(cells, (*WHOLE, "prompt", "text", "instruction")) or next(iter(cells))
        raise TurnError(role, "has no turn to answer. Add one, or delete the row.")
    return _completed(cells, turns)


def drops_prompt(cells: Cells, turns: list[Message]) -> bool:
    """Says whether a whole conversation took the place of a prompt that it does not hold."""
    contents = [turn["content"] for turn in turns]
    return any(all(asked["content"].strip() not in each for each in contents) for asked in _asked(cells))


def first_role(cells: Cells, roles: tuple[str, ...]) -> str | None:
    return next((role for role in roles if role in cells), None)


def _read(cells: Cells, role: str, convert: Callable[..., Read], *arguments: Any) -> Read:
    try:
        return convert(cells.get(role), *arguments)
    except CellError as error:
        raise TurnError(role, str(error)) from None


def _asked(cells: Cells) -> list[Message]:
    if role := first_role(cells, ("prompt", "conversations", "text")):
        return _read(cells, role, as_messages, "user")
    if "instruction" not in cells:
        return []
    texts = (_read(cells, role, as_text) for role in ("instruction", "input"))
    content = "\n\n".join(text for text in texts if text.strip())
    return [*_read(cells, "history", _history), {"role": "user", "content": content}]


def _history(cell: Any) -> list[Message]:
    pairs = [] if is_missing(cell) else parsed(cell) if isinstance(cell, str) else plain(cell)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise CellError(f"holds {excerpt(cell)}, where a list of [instruction, answer] pairs belongs.")
    roles = ("user", "assistant")
    return [{"role": roles[at], "content": as_text(text)} for pair in pairs for at, text in enumerate(pair)]


def _answered(asked: list[Message], reply: list[Message]) -> list[Message]:
    """Returns a whole conversation. A reply that repeats the prompt's last turns does not double them."""
    for start in range(len(asked)):
        repeated = asked[start:]
        if any(turn["role"] == "user" for turn in repeated) and _same(repeated, reply[: len(repeated)]):
            return asked + reply[len(repeated) :]
    # The conversation's own form of the question stands, with its system turn and its earlier turns.
    restarts = asked and asked[-1]["role"] == "user" and reply and reply[0]["role"] in ("system", "user")
    return reply if restarts else asked + reply


def _same(turns: list[Message], others: list[Message]) -> bool:
    def compared(turn: Message) -> Message:
        return turn | {"content": turn["content"].strip(), "weight": None}

    return list(map(compared, turns)) == list(map(compared, others))


def _to_last_answer(turns: list[Message]) -> list[Message]:
    return turns[: max(at for at, turn in enumerate(turns) if turn["role"] == "assistant") + 1]


def _completed(cells: Cells, turns: list[Message]) -> list[Message]:
    """Adds the system turn and the tools that have columns of their own."""
    tools = _read(cells, "tools", as_tools) or turns[0].get("tools")
    turns = [{key: value for key, value in turn.items() if key != "tools"} for turn in turns]
    system = {"role": "system", "content": _read(cells, "system", as_text)}
    if not is_empty(system) and not _same([system], turns[:1]):
        if turns[0]["role"] == "system":
            raise TurnError("system", "is not the system turn that the row's messages have. Keep only one.")
        turns.insert(0, system)
    return [turns[0] | {"tools": tools}, *turns[1:]] if tools else turns

"""Finds the assistant's turns in the text of any chat template, whether or not the template marks them.

A template may trim, move or rewrite what it is given, so searching its text for a message is not safe. The
conversation is rendered once more with a mark in each message. A turn then starts where the text parts from
the prompt that asks for it, and ends at the last end token before the next message's mark.
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from trials.errors import InputError

Message = dict[str, Any]
Render = Callable[[Sequence[Message], bool], str]  # The flag asks for the generation prompt.

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MARK = re.compile(r"QZXMARK\d+XZQ")
_PIECE = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)  # Two tags that differ have no start in common.


class TemplateError(InputError):
    """Says that a chat template refuses a conversation, or that its turns cannot be found."""


class Span(NamedTuple):
    start: int
    end: int


class TurnFinder:
    """Learns from made-up conversations which tokens end a turn.

    Args:
        render: Applies the template.
        tokens: The texts that the tokenizer always reads as one token.
        eos: The tokenizer's end token.
    """

    def __init__(self, render: Render, tokens: Collection[str], eos: str | None) -> None:
        self._render = render
        self._tokens = _any_of([token for token in tokens if token.strip()])
        messages = [{"role": role, "content": _mark(at)} for at, role in enumerate(["user", "assistant"] * 2)]
        text = render(messages, False)
        if _MARK.findall(text)[-3:] != [_mark(1), _mark(2), _mark(3)]:
            raise TemplateError("it does not write the text of each message once and in order")
        *_, between, header, after = _MARK.split(text)
        earlier, last = self._tokens.findall(between), self._tokens.findall(after)
        # Several tokens may close a turn, but none of them is a header's.
        closing = [token for token in last if token in earlier and (token == eos or token not in header)]
        if closing:
            earlier = last = [eos if eos in closing else closing[-1]]
        if not earlier:
            raise TemplateError(
                f"it ends a turn with {between!r}, which has none of the tokenizer's special tokens, so the "
                "model could not learn to stop"
            )
        self._is_left_open = not last  # GLM ends a turn only with the header of the next.
        self._end: str = (last or earlier)[0]
        self._call_end = self._end
        with suppress(TemplateError):  # Most templates know no tools.
            self._call_end = self._find_call_end()
        self.stop_tokens = list(dict.fromkeys([self._end, self._call_end]))
        self._ends = _any_of([*self.stop_tokens, earlier[0]])

    def history(self, prompt: Sequence[Message], turns: Sequence[int]) -> list[Span]:
        """Returns where the assistant's messages with these indices are in the text of a prompt."""
        return self._find(prompt, True, turns)[1] if turns else []

    def reply(self, prompt: Sequence[Message], reply: Sequence[Message]) -> str:
        """Returns what the model must write after a prompt: a reply without its header, to its end token."""
        if not prompt or reply[0]["role"] != "assistant":
            raise TemplateError("a reply must follow a prompt, and start with the assistant's turn")
        turns = [len(prompt) + at for at, message in enumerate(reply) if message["role"] == "assistant"]
        text, spans = self._find([*prompt, *reply], False, turns)
        return text[spans[0].start : spans[-1].end]

    def _find(self, messages: Sequence[Message], asks: bool, turns: Sequence[int]) -> tuple[str, list[Span]]:
        marked = [_with_mark(self._without_ends(message), at) for at, message in enumerate(messages)]
        text, copy = self._render(messages, asks), self._render(marked, asks)
        if self._is_left_open and not asks:
            end = self._call_end if messages[-1].get("tool_calls") else self._end
            text, copy = text + end, copy + end
        if self._without_ends(_MARK.sub("", copy)) != self._without_ends(text):
            raise TemplateError("it changes a message in a way that hides where the turns are")
        later = [at for at in range(turns[0], len(messages)) if messages[at]["role"] == "assistant"]
        starts = [self._start(copy, marked, at) for at in later]
        spans = []
        for at, start, limit in zip(later, starts, [*starts[1:], len(copy)], strict=True):
            if at in turns:
                end = self._end_of(copy, start, limit, at)
                _check_written(copy[start:end], marked[at], at)
                spans.append(Span(*(len(_MARK.sub("", copy[:place])) for place in (start, end))))
        return text, spans

    def _start(self, copy: str, marked: Sequence[Message], at: int) -> int:
        prompt = self._render(marked[:at], True)
        if copy.startswith(prompt):
            return len(prompt)
        # What comes before the last message may differ, as when the system's text moves to the last question.
        anchor = next((mark for mark in reversed(_MARK.findall(prompt)) if copy.count(mark) == 1), None)
        if anchor:
            asked, place = prompt.rpartition(anchor)[2], copy.index(anchor) + len(anchor)
            common = _common_length(asked, copy[place:])
            if not self._ends.search(asked, common):
                return place + common
        raise TemplateError(f"it writes message {at + 1} in a way that hides where it starts")

    def _end_of(self, copy: str, start: int, limit: int, at: int) -> int:
        others = (mark.start() for mark in _MARK.finditer(copy, start, limit) if mark[0] != _mark(at))
        ends = [end.end() for end in self._ends.finditer(copy, start, next(others, limit))]
        if not ends:
            raise TemplateError(f"it writes no end token after message {at + 1}")
        return ends[-1]

    def _find_call_end(self) -> str:
        function = {"name": "f", "arguments": {"a": _mark(1)}}
        call = {"id": "a1b2c3d4e", "type": "function", "function": function}
        messages: list[Message] = [
            {"role": "user", "content": _mark(0)},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": _mark(2)},
        ]
        after, between = (self._render(messages[:n], False).partition(_mark(1))[2] for n in (2, 3))
        closing = self._tokens.findall(after)
        if self._is_left_open:
            closing = self._tokens.findall(between)[: len(closing) + 1]
        return closing[-1] if closing and self._end not in closing else self._end

    def _without_ends(self, value: Any) -> Any:
        """Overwrites the end tokens that a message spells, keeping its length."""
        if isinstance(value, dict):
            return {key: self._without_ends(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._without_ends(each) for each in value]
        return self._ends.sub(lambda end: "x" * len(end[0]), value) if isinstance(value, str) else value


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def check_prompt(render: Render, prompt: Sequence[Message]) -> None:
    """Refuses to lose a turn: many templates pass over a role that they do not know."""
    written = set(_MARK.findall(render([_with_mark(each, at) for at, each in enumerate(prompt)], True)))
    for at, message in enumerate(prompt):
        if message["role"] != "assistant" and message["content"].strip() and _mark(at) not in written:
            raise TemplateError(f"it leaves out message {at + 1}, the {message['role']}'s")


def _mark(at: int) -> str:
    return f"QZXMARK{at}XZQ"


def _with_mark(message: Message, at: int) -> Message:
    """Puts the mark where a template neither trims nor looks: it tests how a question starts and ends."""
    content = message.get("content") or ""
    if not isinstance(content, str) or (message["role"] == "assistant" and not content.strip()):
        return message
    place = len(content.rstrip())
    if message["role"] != "assistant" and (first_word := re.match(r"\s*\S+", content)):
        place = first_word.end()
    return message | {"content": content[:place] + _mark(at) + content[place:]}


def _check_written(turn: str, message: Message, at: int) -> None:
    calls = [call.get("function", call) for call in message.get("tool_calls") or []]
    if any(call.get("name", "") not in turn for call in calls):
        raise TemplateError(f"it does not write the tool calls of message {at + 1}")
    if not calls and _mark(at) in str(message.get("content")) and _mark(at) not in turn:
        raise TemplateError(f"it does not write the text of message {at + 1} in that turn")


def _common_length(first: str, second: str) -> int:
    pairs = zip(_PIECE.finditer(first), _PIECE.finditer(second), strict=False)
    return sum(len(one[0]) for one, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")

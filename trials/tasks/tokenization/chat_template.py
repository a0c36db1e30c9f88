"""Turns conversations into tokens through a tokenizer's chat template, and labels the assistant's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any

from trials.tasks.metrics.losses import IGNORED_LABEL
from trials.tasks.tokenization.turns import (
    REASONING_KEYS,
    Message,
    Span,
    TemplateError,
    TurnFinder,
    check_prompt,
    is_learned,
)

# A template that prints today's date gets this one, or else trials on different days would differ.
DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_QUOTED_LENGTH = 60
_TEXT = "ANY-ANSWER"


class ChatTemplate:
    """Gives the tokens that the model sees at inference. Whatever it cannot do raises TemplateError.

    Messages are as transformers takes them. The first may hold `tools`, and an assistant's with a `weight`
    of 0 is not learned.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _turns(self) -> TurnFinder:
        added = [token.content for token in self._tokenizer.added_tokens_decoder.values()]
        return TurnFinder(self._render, added, self._tokenizer.eos_token)

    def stop_ids(self) -> list[int]:
        """Returns the tokens that end an answer or a tool call."""
        return self._tokenizer.convert_tokens_to_ids(self._turns.stop_tokens)

    def opening(self) -> str:
        """Returns the visible text with which every answer starts, such as Qwen3's empty thought."""
        reply = self._turns.reply(
            [{"role": "user", "content": "?"}], [{"role": "assistant", "content": _TEXT}]
        )
        return self._tokenizer.decode(self._ids(reply.partition(_TEXT)[0]), skip_special_tokens=True).strip()

    def encode(self, messages: Sequence[Message], max_length: int | None) -> tuple[list[int], list[int]]:
        """Returns the ids and labels of a row, which loses its end if it is long.

        The ids are the prompt of the last learned turn, exactly as at inference, and then that turn. Earlier
        turns are learned as that prompt holds them. A turn that opens the conversation has no prompt to be
        learned from.
        """
        turns = [at for at, each in enumerate(messages) if at and is_learned(each)]
        if not turns:
            with _naming(messages):
                ids = self._render(messages, False, tokenize=True)[:max_length]
            return ids, [IGNORED_LABEL] * len(ids)
        *earlier, last = turns
        with _naming(messages):
            text, prompt, (reply,) = self._continued(messages[:last], [messages[last]])
            spans = self._turns.history(messages[:last], earlier)
        labels = [IGNORED_LABEL] * len(prompt)
        for start, end in self._in_tokens(spans, text, prompt):
            labels[start:end] = prompt[start:end]
        return (prompt + reply)[:max_length], [IGNORED_LABEL, *(labels + reply)[1:max_length]]

    def drops_thought(self, messages: Sequence[Message]) -> bool:
        """Says whether the last turn has a thought that the template does not write."""
        *earlier, last = messages
        bare = {key: value for key, value in last.items() if key not in REASONING_KEYS}
        thought, _, answer = last["content"].rpartition("</think>")
        if thought.replace("<think>", "").strip():
            bare["content"] = answer
        return bare != last and self._render([*earlier, bare], False) == self._render(messages, False)

    def prompt(self, messages: Sequence[Message], max_length: int | None) -> list[int]:
        """Returns the ids that ask for the next turn. A long prompt loses its start."""
        if not messages:
            raise TemplateError("there is no message to answer")
        with _naming(messages):
            check_prompt(self._render, messages)
            return self._keep_end(self._render(messages, True, tokenize=True), max_length)

    def pair(
        self,
        prompt: Sequence[Message],
        chosen: Sequence[Message],
        rejected: Sequence[Message],
        max_length: int,
    ) -> tuple[list[int], list[int], list[int]]:
        """Returns the ids of a prompt and of two replies, each of which fits `max_length` with the prompt.

        The prompt loses its start, down to half of the length. A reply that is still too long loses its end,
        and with it the end token, which would teach the model to stop there.
        """
        with _naming(prompt):
            _, ids, replies = self._continued(prompt, chosen, rejected)
        first, second = (reply[: max(max_length - len(ids), max_length // 2)] for reply in replies)
        return self._keep_end(ids, max_length - max(len(first), len(second))), first, second

    def _continued(
        self, prompt: Sequence[Message], *replies: Sequence[Message]
    ) -> tuple[str, list[int], list[list[int]]]:
        """Returns a prompt's text and ids, and the ids of each reply to it."""
        check_prompt(self._render, prompt)
        text = self._render(prompt, True)
        for reply in replies if self._tokenizer.sanitize_control_tokens else ():
            whole = [*prompt, *reply]
            if self._render(whole, False, tokenize=True) != self._ids(self._render(whole, False)):
                raise TemplateError("a message spells a control token, which this tokenizer reads as text")
        ids = self._ids(text)
        return text, ids, [self._ids_after(text, ids, self._turns.reply(prompt, reply)) for reply in replies]

    def _render(self, messages: Sequence[Message], asks: bool, tokenize: bool = False) -> Any:
        tools = messages[0].get("tools") or None
        plain = [{key: each[key] for key in each if key not in ("tools", "weight")} for each in messages]
        try:
            template = self._tokenizer.get_chat_template(tools=tools)
            return self._tokenizer.apply_chat_template(
                plain,
                tools=tools,
                chat_template=_TODAY.sub(lambda call: repr(DATE.strftime(call[2])), template),
                add_generation_prompt=asks,
                tokenize=tokenize,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise TemplateError(f"it fails with: {' '.join(str(error).split()).rstrip('.')}") from None

    def _ids(self, text: str) -> list[int]:
        """Adds no bos token, since a template writes its own."""
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _ids_after(self, prompt: str, prompt_ids: list[int], reply: str) -> list[int]:
        """Keeps a reply from merging with the prompt's last token, which it cannot do at inference."""
        # On its own, a text may get a space before it, so another text stands in for such a prompt.
        for before in (prompt, "\n", "0"):
            start, ids = prompt_ids if before is prompt else self._ids(before), self._ids(before + reply)
            if ids[: len(start)] == start:
                return ids[len(start) :]
        return self._ids(reply)

    def _in_tokens(self, spans: Sequence[Span], text: str, ids: list[int]) -> Iterator[Span]:
        """Reads on from each turn's end token, where a tokenizer starts anew, so that time stays linear."""
        place = count = 0
        for span in spans:
            start, end = (count + self._tokens_within(text[place:at], ids[count:]) for at in span)
            yield Span(start, end)
            if text.endswith(token := self._tokenizer.convert_ids_to_tokens(ids[end - 1]), 0, span.end):
                place, count = span.end - len(token), end - 1

    def _tokens_within(self, start: str, ids: list[int]) -> int:
        """Counts the tokens of a text that lie wholly in its start. On its own, that may end in others."""
        own, decode = self._ids(start), self._tokenizer.decode
        pairs = enumerate(zip(own, ids, strict=False))
        if (count := next((at for at, (one, other) in pairs if one != other), None)) is None:
            return len(own)
        first = max(count - 1, 0)  # Decoding may drop the space before a first token.
        while count < len(ids) and decode(own[first:]).startswith(decode(ids[first : count + 1])):
            count += 1
        return count

    def _keep_end(self, ids: list[int], max_length: int | None) -> list[int]:
        if max_length is None or len(ids) <= max_length:
            return ids
        kept = 1 if ids[0] == self._tokenizer.bos_token_id and max_length > 1 else 0
        return ids[:kept] + ids[len(ids) - max_length + kept :]


@contextmanager
def _naming(messages: Sequence[Message]) -> Iterator[None]:
    """Quotes the conversation in an error, by its first question, as many rows share a system turn."""
    try:
        yield
    except TemplateError as error:
        first = next((each for each in messages if each["role"] == "user"), messages[0])
        quoted, roles = str(first.get("content"))[:_QUOTED_LENGTH], [each["role"] for each in messages]
        raise TemplateError(
            f"the chat template cannot take the conversation with {quoted!r} ({', '.join(roles)}): {error}. "
            "Change the conversation, or set model.chat_template to another template"
        ) from None

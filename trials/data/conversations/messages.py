"""Turns a raw cell into messages, in the one form that chat templates take."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trials.data.cells import as_text
from trials.data.conversations.nested import is_missing, parsed, plain
from trials.data.errors import CellError, excerpt
from trials.tasks.tokenization.turns import REASONING_KEYS, Message

ROLE_NAMES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}
ROLES = {name: role for role, names in ROLE_NAMES.items() for name in names}
LEARNING_SWITCHES = ("train", "training", "loss")  # Axolotl and ms-swift have these for a weight of 0.
TEXT_KEYS = ("name", "tool_call_id", *REASONING_KEYS)
TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA_KEYS = ("image", "images", "audio", "video")
QUOTE = r"""\\?['"\u2018\u2019\u201c\u201d]+"""  # Editors curl them, and exports escape or double them.
# Any other text that starts with a bracket, such as an answer in JSON, is only a text.
MEANT_AS_MESSAGES = re.compile(
    rf"""\s*\[\s*\{{(?=.*?\b(content|value|tool_calls){QUOTE}\s*:)
    .*?\b(role|from){QUOTE}\s*:\s*{QUOTE}({"|".join(ROLES)}){QUOTE}""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


def as_messages(cell: Any, role_of_text: str | None = None) -> list[Message]:
    """Returns a cell's messages. A plain text is one turn of `role_of_text`, or is refused without one."""
    if isinstance(cell, bytes):
        cell = as_text(cell)
    items = parsed(cell) if isinstance(cell, str) and _is_list(cell, role_of_text) else plain(cell)
    if isinstance(items, dict):
        items = _transposed(items)
    if isinstance(items, list):
        return [_numbered(item, number) for number, item in enumerate(items, 1)]
    if role_of_text:
        return [{"role": role_of_text, "content": as_text(cell)}]
    if is_missing(cell):
        return []
    raise CellError(f"holds {excerpt(cell)}, where a list of messages belongs, such as {EXAMPLE}.")


def as_tools(cell: Any) -> list[dict[str, Any]]:
    """Returns the schemas of the tools that a conversation may call."""
    tools = _objects(cell)
    if not all(isinstance(tool, dict) for tool in tools):
        raise CellError(f"holds {excerpt(cell)}, where a list of JSON schemas belongs.")
    return tools


def as_json(messages: list[Message]) -> str:
    return json.dumps(messages, ensure_ascii=False)


def is_empty(message: Message) -> bool:
    return not message["content"].strip() and not message.keys() & {"tool_calls", *REASONING_KEYS}


def opening(messages: list[Message]) -> list[Message]:
    """Returns the turns before the first answer. A greeting that comes before any user turn is no answer."""
    roles = [message["role"] for message in messages]
    asked = roles.index("user") if "user" in roles else 0
    answers = (at for at, role in enumerate(roles) if role == "assistant" and at > asked)
    return messages[: next(answers, None)]


def _is_list(text: str, role_of_text: str | None) -> bool:
    if role_of_text is None:
        return text.lstrip().startswith("[")
    if not MEANT_AS_MESSAGES.match(text):
        return False
    with suppress(ValueError, RecursionError):  # A question may quote a list, and go on.
        return json.JSONDecoder().raw_decode(text.strip())[1] == len(text.strip())
    return True


def _transposed(item: dict[str, Any]) -> list[Any]:
    """Returns the messages of one object, which has a list for each key if it is a Sequence of `datasets`."""
    if item and all(isinstance(each, list) for each in item.values()):
        with suppress(ValueError):
            return [plain(dict(zip(item, each, strict=True))) for each in zip(*item.values(), strict=True)]
    return [item]


def _numbered(item: Any, number: int) -> Message:
    try:
        return _message(item)
    except CellError as error:
        raise CellError(f"has a bad message {number}: it {error}") from None


def _message(item: Any) -> Message:
    if not isinstance(item, Mapping) or not item.keys() & {"role", "from"}:
        raise CellError(f"is {excerpt(item)}, which has no role. Write the messages as {EXAMPLE}.")
    name = as_text(item.get("role", item.get("from"))).strip().casefold()
    if name not in ROLES:
        raise CellError(f"has the unknown role {excerpt(name)}. Choose from: {', '.join(ROLE_NAMES)}.")
    if media := [key for key in MEDIA_KEYS if item.get(key)]:
        raise CellError(f"has {media[0]!r}, but only text can be read. Remove it, or the row.")
    content, calls = item.get("content", item.get("value")), item.get("tool_calls", item.get("function_call"))
    if name == "function_call":
        content, calls = "", content
    texts = {key: text for key in TEXT_KEYS if (text := as_text(item.get(key)))}
    if content is None and (others := item.keys() - {"role", "from", "weight"}) and not calls and not texts:
        raise CellError(f"has no content, only {excerpt(sorted(others))}. Put its text under 'content'.")
    message: Message = {"role": ROLES[name], "content": _content(content), **texts}
    if calls := _objects(calls):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if (weight := item.get("weight", 1)) not in (0, 1):
        raise CellError(f"has the weight {excerpt(weight)}. Give 1 to learn the turn, or 0 not to.")
    if 0 in (weight, *map(item.get, LEARNING_SWITCHES)) and message["role"] == "assistant":
        message["weight"] = 0
    if tools := as_tools(item.get("tools")):
        message["tools"] = tools
    return message


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content)
    texts = []
    for part in content:
        if isinstance(part, dict) and (part.get("type", "text") not in TEXT_PARTS or "text" not in part):
            kind = excerpt(part.get("type", part))
            raise CellError(f"has the part {kind}, but only text can be read. Remove it, or the row.")
        texts.append(as_text(part["text"] if isinstance(part, dict) else part))
    return "".join(texts)


def _objects(cell: Any) -> list[Any]:
    """Returns the items of a list, where the list or each item may be written as text."""
    if is_missing(cell):
        return []
    items = _decoded(plain(cell))
    return [_decoded(item) for item in items] if isinstance(items, list) else [items]


def _decoded(value: Any) -> Any:
    return parsed(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        example = '{"type": "function", "function": {"name": "...", "arguments": {...}}}'
        raise CellError(f"has the tool call {excerpt(call)}, which names no function. Write it as {example}.")
    # OpenAI writes the arguments as JSON text, which a template would quote a second time.
    arguments = _decoded(function.get("arguments", function.get("parameters")) or {})
    named = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return named | ({"id": call["id"]} if "id" in call else {})

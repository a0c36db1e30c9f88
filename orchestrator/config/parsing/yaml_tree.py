"""YAML text as a tree of mappings, lists and scalars that know their lines."""

from collections.abc import Iterator
from typing import Any

from ruamel.yaml.events import CollectionEndEvent, MappingStartEvent, ScalarEvent

from orchestrator.config.dotted_keys import join
from orchestrator.config.parsing.decimal_commas import joined, rejoin_numbers
from orchestrator.config.parsing.env_vars import reveal_references
from orchestrator.config.parsing.errors import UnreadableError
from orchestrator.config.parsing.scalars import Scalar, shown
from orchestrator.config.parsing.yaml_events import line_of, read_events

MAX_KEY_LENGTH = 200
_CORE = "tag:yaml.org,2002:"
_TEXT_TAGS = ("!", f"{_CORE}str")
_TAGS = (None, *_TEXT_TAGS, *(_CORE + name for name in ("int", "float", "bool", "null", "map", "seq")))


class _Mapping(dict[str, Any]):
    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


def parse(text: str) -> Any:
    events = iter(read_events(text))
    first = next(events, None)
    return Scalar("") if first is None else _node(first, events)


def key_lines(node: Any, key: str = "") -> Iterator[tuple[str, int]]:
    """The line of each dotted key, and of each scalar in a list."""
    if isinstance(node, _Mapping):
        for name, item in node.items():
            yield join(key, name), node.lines[name]
            yield from key_lines(item, join(key, name))
    elif isinstance(node, list):
        for index, item in enumerate(node):
            if isinstance(item, Scalar):
                yield f"{key}[{index}]", item.line
            yield from key_lines(item, f"{key}[{index}]")


def _node(event: Any, rest: Iterator[Any]) -> Any:
    if event.tag not in _TAGS:
        tag = event.tag.replace(_CORE, "!!")
        raise UnreadableError(
            f"the tag {tag!r} is not supported. Remove it, or quote the value", line_of(event)
        )
    if isinstance(event, ScalarEvent):
        return _scalar(event)
    items = []
    while not isinstance(inner := next(rest), CollectionEndEvent):
        items.append(_node(inner, rest))
    if isinstance(event, MappingStartEvent):
        return _mapping(items, line_of(event))
    return rejoin_numbers(items)


def _scalar(event: ScalarEvent) -> Scalar:
    # JSON writes characters past U+FFFF as two escapes, which the parser leaves apart.
    text = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    quoted = event.tag in _TEXT_TAGS if event.tag else bool(event.style)
    return Scalar(reveal_references(text), quoted, line_of(event), event.start_mark.column)


def _mapping(items: list[Any], line: int) -> _Mapping:
    mapping = _Mapping()
    sources: list[Any] = []
    for key, value in _pairs(items):
        if not isinstance(key, Scalar):
            raise UnreadableError(f"a key must be text, not {shown(key)}. Check the brackets", line)
        if len(key.text) > MAX_KEY_LENGTH:
            raise UnreadableError(f"a key is longer than the limit of {MAX_KEY_LENGTH} characters", key.line)
        if key.text == "<<" and not key.quoted:
            sources += value if isinstance(value, list) else [value]
        elif key.text in mapping:
            message = f"the key {shown(key)} is set twice, first on line {mapping.lines[key.text]}. Keep one"
            raise UnreadableError(message, key.line)
        else:
            mapping[key.text], mapping.lines[key.text] = value, key.line
    for source in sources:
        if not isinstance(source, _Mapping):
            raise UnreadableError(f"<< merges mappings, but got {shown(source)}", line)
        for name in source:
            mapping.setdefault(name, source[name])
            mapping.lines.setdefault(name, source.lines[name])
    return mapping


def _pairs(items: list[Any]) -> list[tuple[Any, Any]]:
    pairs: list[tuple[Any, Any]] = []
    for key, value in zip(items[::2], items[1::2], strict=True):
        # YAML reads {min: 0,1} as min: 0 and a key 1 with no value.
        if pairs and isinstance(value, Scalar) and not value.text and (number := joined(pairs[-1][1], key)):
            pairs[-1] = (pairs[-1][0], number)
        else:
            pairs.append((key, value))
    return pairs

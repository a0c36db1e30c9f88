"""YAML text as a stream of parser events, with aliases expanded and the limits enforced on the way."""

from collections.abc import Iterable, Iterator

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import (
    AliasEvent,
    CollectionEndEvent,
    CollectionStartEvent,
    DocumentStartEvent,
    Event,
    NodeEvent,
    ScalarEvent,
)
from ruamel.yaml.reader import ReaderError

from orchestrator.config.parsing.env_vars import hide_references, reveal_references
from orchestrator.config.parsing.errors import UnreadableError
from orchestrator.config.parsing.text_file import MAX_BYTES, ODD_SPACES

MAX_NODES = 20_000
MAX_DEPTH = 32


def read_events(text: str) -> list[Event]:
    """The events of the text's one document: scalars, and the starts and ends of lists and mappings."""
    events: list[Event] = []
    nodes = characters = depth = 0
    for event in _expand_aliases(_only_document(_parse(text))):
        events.append(event)
        nodes += isinstance(event, NodeEvent)
        characters += len(event.value) if isinstance(event, ScalarEvent) else 0
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if nodes > MAX_NODES or characters > MAX_BYTES:
            limit = f"{MAX_NODES:,} keys and values" if nodes > MAX_NODES else "1 MB of text"
            raise UnreadableError(f"with aliases expanded, the config is over the limit of {limit}")
        if depth > MAX_DEPTH:
            raise UnreadableError(
                f"the nesting is deeper than the limit of {MAX_DEPTH} levels", line_of(event)
            )
    return events


def line_of(event: Event) -> int:
    return int(event.start_mark.line) + 1


def _parse(text: str) -> Iterator[Event]:
    try:
        yield from YAML(typ="safe", pure=True).parse(hide_references(text))
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        message = f"found the control character U+{error.character:04X}, so this is not a YAML text file"
        raise UnreadableError(message, line) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (AssertionError, OverflowError, ValueError):
        # The parser lets these out for an unknown %YAML version and for an escape past Unicode's end.
        raise UnreadableError("not valid YAML: check any %YAML directive and \\U escapes") from None


def _syntax_error(error: MarkedYAMLError, text: str) -> UnreadableError:
    # The parser's own message quotes the line, which may hold a password.
    line = error.problem_mark.line + 1
    if text[error.problem_mark.index :].startswith("\t"):
        return UnreadableError("found a tab, where YAML allows only spaces. Replace it with spaces", line)
    if text[error.problem_mark.index :].startswith("```"):
        return UnreadableError("found a Markdown code fence. Remove the lines that start with ```", line)
    if any(letter in ODD_SPACES for letter in "".join(text.split("\n")[line - 1 : line])):
        return UnreadableError("found a no-break or other special space. Replace it with a plain one", line)
    problem = reveal_references(str(error.problem))
    if error.context and error.context_mark:
        problem += f", {error.context} that starts on line {error.context_mark.line + 1}"
    hint = "Check the indentation and the brackets, and quote text that holds ': ' or starts with a symbol"
    return UnreadableError(f"not valid YAML: {problem}. {hint}", line)


def _only_document(events: Iterable[Event]) -> Iterator[Event]:
    documents = 0
    for event in events:
        documents += isinstance(event, DocumentStartEvent)
        if documents <= 1:
            if isinstance(event, NodeEvent | CollectionEndEvent):
                yield event
        elif isinstance(event, NodeEvent) and getattr(event, "value", None) != "":
            raise UnreadableError("a second YAML document starts here, but a config is one", line_of(event))


def _expand_aliases(events: Iterable[Event]) -> Iterator[Event]:
    seen: list[Event] = []
    anchors: dict[str, slice] = {}
    open_nodes: list[tuple[str | None, int]] = []
    for event in events:
        start = len(seen)
        if isinstance(event, AliasEvent):
            if event.anchor not in anchors:
                message = f"the alias *{event.anchor} needs an anchor &{event.anchor} that ends before it"
                raise UnreadableError(message, line_of(event))
            seen.extend(seen[anchors[event.anchor]])
        else:
            seen.append(event)
            if isinstance(event, NodeEvent):
                open_nodes.append((event.anchor, start))
            if not isinstance(event, CollectionStartEvent):
                anchor, first = open_nodes.pop()
                if anchor:
                    anchors[anchor] = slice(first, len(seen))
        yield from seen[start:]

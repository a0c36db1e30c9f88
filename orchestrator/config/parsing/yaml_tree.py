"""Reads YAML into dicts, lists and untyped scalars, and notes the line of each key."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent, ScalarEvent
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from orchestrator.config.dotted_keys import MAX_DEPTH, join
from orchestrator.config.parsing.errors import UnreadableError
from orchestrator.config.parsing.scalars import Scalar, shown
from trials.data.encoding import GUESSED_ENCODING, NON_ASCII_WORD, detect_encoding
from trials.masking.names import secrecy

MAX_BYTES = 1_000_000
MAX_NODES = 20_000
MAX_KEY_LENGTH = 200
_FILE_PROBLEMS = {FileNotFoundError: "no such file", IsADirectoryError: "this is a folder. Name a YAML file"}
_CORE = "tag:yaml.org,2002:"
_TEXT_TAGS = ("!", f"{_CORE}str")
_TAGS = (*_TEXT_TAGS, *(_CORE + name for name in ("int", "float", "bool", "null", "map", "seq")))
# Text copied from a web page has these in place of spaces, and YAML takes them for letters.
_ODD_SPACES = "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000"
_LINE_END = re.compile(r"\r{0,2}\n|\r")
_BEFORE_VALUE = re.compile(r"^[\s-]*+(?:[\w.-]++\s*+:\s*)?")
# YAML would split each of these in brackets, so their punctuation is hidden from it.
_ONE_VALUE = re.compile(
    r"""\$\{[A-Za-z_][^{}\n"']*+\}                       # a variable, as in {train: ${DIR}/a.csv}
    | (?<![\w.])[0-9]++,0[0-9]                           # a decimal comma, as in [0,01]
    | (?<=:\ )[-+]?[0-9]++,[0-9][-+0-9eE]*+(?=\s*+[,}])  # a decimal comma, as in {min: 0,1}""",
    re.VERBOSE,
)
_PUNCTUATION, _NONCHARACTERS = "{}[],:#", "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5\ufdd6"
_HIDE, _REVEAL = str.maketrans(_PUNCTUATION, _NONCHARACTERS), str.maketrans(_NONCHARACTERS, _PUNCTUATION)
_MAYBE_ONE_NUMBER = re.compile(
    r"""(?<![0-9],) (?!(?<=\[)[1-9][0-9]*+,[0-9]++\])  # [16,32,64] and [2,3] are plainly lists
    [-+]?[0-9]++,[0-9]++([eE][-+]?[0-9]+)?(?=\s*+\]|,\s)""",
    re.VERBOSE,
)


def read_text(path: Path, warnings: list[str]) -> str:
    """Returns a config file's text, however an editor saved it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        problem = _FILE_PROBLEMS.get(type(error), f"cannot read the file: {error.strerror}")
        raise UnreadableError(problem) from None
    if len(content) > MAX_BYTES:
        raise UnreadableError("the file is over 1 MB, the limit for a config")
    encoding = detect_encoding(content)
    if content.decode(encoding, "replace").count("\0") > 1:  # The parser names a single one's line.
        raise UnreadableError("this is not a text file. Save the config as YAML in UTF-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(error.object[: error.start].decode(encoding, "replace")))
        problem = f"the byte 0x{error.object[error.start]:02X} on this line is not valid {encoding}"
        raise UnreadableError(f"{problem}. Retype it, and save the config as UTF-8", line) from None
    if encoding == GUESSED_ENCODING and (word := NON_ASCII_WORD.search(text)):
        warnings.append(
            f"{path}: the file is not UTF-8, and was read as Windows-1252, which gives {word[0]!r} on line "
            f"{len(_LINE_END.split(text[: word.start()]))}. Save it as UTF-8"
        )
    # Joining files leaves byte-order marks on later lines too.
    lines = (line.lstrip("\ufeff").rstrip(f" \t{_ODD_SPACES}") for line in _LINE_END.split(text))
    return "\n".join(
        _BEFORE_VALUE.sub(lambda start: re.sub(f"[{_ODD_SPACES}]", " ", start[0]), line) for line in lines
    )


def parse(text: str) -> tuple[Any, dict[str, int]]:
    """Returns the tree of the text's one document, and the line of each dotted key in it."""
    text = _ONE_VALUE.sub(lambda value: value[0].translate(_HIDE), text)
    documents, builder = _compose(text), _TreeBuilder(text)
    return builder.build(documents[0], "", 0) if documents else Scalar(""), builder.lines


def _line(node: Any) -> int:
    return int(node.start_mark.line) + 1


@dataclass
class _Limits:
    nodes: int = 0
    characters: int = 0

    def count(self, node: Any, depth: int) -> None:
        self.nodes += 1
        self.characters += len(node.value) if isinstance(getattr(node, "value", None), str) else 0
        if self.nodes > MAX_NODES or self.characters > MAX_BYTES:
            limit = f"{MAX_NODES:,} keys and values" if self.nodes > MAX_NODES else "1 MB of text"
            raise UnreadableError(f"with aliases expanded, the config is over the limit of {limit}")
        if depth > MAX_DEPTH:
            raise UnreadableError(f"the nesting is deeper than the limit of {MAX_DEPTH} levels", _line(node))


class _CheckingComposer(Composer):
    """Checks each node as it comes, so that a huge config is refused before the rest is parsed."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors, self._limits = False, _Limits()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        if parent is None and self._limits.nodes and getattr(event, "value", None) != "":
            raise UnreadableError("a second YAML document starts here, but a config is one", _line(event))
        self._limits.count(event, self.depth)
        if isinstance(event, AliasEvent):
            if event.anchor not in self.anchors or not self.anchors[event.anchor].end_mark:
                _refuse_unquoted_secret(index, "*", event)
                message = f"the alias *{event.anchor} needs an anchor &{event.anchor} that ends before it"
                raise UnreadableError(f"{message}. If it is a glob, quote it", _line(event))
        elif event.tag and event.tag not in _TAGS:
            _refuse_unquoted_secret(index, "!", event)
            tag = event.tag.replace(_CORE, "!!")
            raise UnreadableError(
                f"the tag {tag!r} is not supported. Remove it, or quote the value", _line(event)
            )
        elif event.anchor and isinstance(event, ScalarEvent) and not (event.value or event.style):
            _refuse_unquoted_secret(index, "&", event)  # It would be read as null.
        if getattr(event, "tag", None) and isinstance(event, ScalarEvent):
            event.style = '"' if event.tag in _TEXT_TAGS else None  # A tag decides what quotes otherwise do.
        return super().compose_node(parent, index)


def _refuse_unquoted_secret(key: Any, mark: str, event: Any) -> None:
    """A password may start with one of YAML's marks, and the usual error would quote it."""
    if isinstance(key, ScalarNode) and secrecy(key.value, "some-secret"):
        raise UnreadableError(f"the value of {key.value} starts with {mark}. Quote it", _line(event))


def _compose(text: str) -> list[Any]:
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Composer = _CheckingComposer
    try:
        return list(yaml.compose_all(text))
    except ReaderError as error:
        message = f"found the control character U+{error.character:04X}, so this is not a YAML text file"
        raise UnreadableError(message, text.count("\n", 0, error.position) + 1) from None
    except MarkedYAMLError as error:
        raise UnreadableError(_syntax_problem(error, text), error.problem_mark.line + 1) from None
    except (AssertionError, OverflowError, ValueError):
        # The parser lets these out for an unknown %YAML version and for an escape past Unicode's end.
        raise UnreadableError("not valid YAML: check any %YAML directive and \\U escapes") from None


def _syntax_problem(error: MarkedYAMLError, text: str) -> str:
    # The parser's whole message quotes the line, which may hold a password.
    mark = error.problem_mark
    if text.startswith("\t", mark.index):
        return "found a tab, where YAML allows only spaces. Replace it with spaces"
    if text.startswith("```", mark.index):
        return "found a Markdown code fence. Remove the lines that start with ```"
    if set(_ODD_SPACES) & set(text[mark.index - mark.column :].partition("\n")[0]):
        return "found a no-break or other special space. Replace it with a plain one"
    problem = str(error.problem).translate(_REVEAL)
    if error.context and error.context_mark:
        problem += f", {error.context} that starts on line {error.context_mark.line + 1}"
    hint = "Check the indentation and the brackets, and quote text that holds ': ' or starts with a symbol"
    return f"not valid YAML: {problem}. {hint}"


@dataclass
class _TreeBuilder:
    """Converts ruamel's nodes. An alias is copied, and so counts against the limits again."""

    text: str
    lines: dict[str, int] = field(default_factory=dict)
    limits: _Limits = field(default_factory=_Limits)

    def build(self, node: Any, key: str, depth: int) -> Any:
        self.limits.count(node, depth)
        self.lines.setdefault(key, _line(node))
        if isinstance(node, MappingNode):
            return self._mapping(node, key, depth + 1)
        if isinstance(node, SequenceNode):
            return [self.build(item, f"{key}[{index}]", depth + 1) for index, item in enumerate(node.value)]
        # JSON writes characters past U+FFFF as two escapes, which the parser leaves apart.
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace").translate(_REVEAL)
        with_next = _MAYBE_ONE_NUMBER.match(self.text, node.start_mark.index)
        return Scalar(text, bool(node.style), with_next[0] if with_next else None)

    def _mapping(self, node: MappingNode, key: str, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: list[Any] = []
        for name_node, value in node.value:
            name, line = self.build(name_node, key, depth), _line(name_node)
            if not isinstance(name, Scalar):
                raise UnreadableError(f"a key must be text, not {shown(name)}. Check the brackets", line)
            if len(name.text) > MAX_KEY_LENGTH:
                raise UnreadableError(f"a key is longer than the limit of {MAX_KEY_LENGTH} characters", line)
            if name == Scalar("<<"):
                merged += value.value if isinstance(value, SequenceNode) else [value]
                continue
            first_line = self.lines.setdefault(join(key, name.text), line)
            if name.text in mapping:
                raise UnreadableError(
                    f"the key {shown(name)} is set twice, first on line {first_line}. Keep one", line
                )
            mapping[name.text] = self.build(value, join(key, name.text), depth)
        for source in (self.build(each, key, depth) for each in merged):
            if not isinstance(source, dict):
                raise UnreadableError(f"<< merges mappings, but got {shown(source)}", _line(node))
            mapping |= {name: item for name, item in source.items() if name not in mapping}
        return mapping

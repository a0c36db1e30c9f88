"""Records where each key was written, and what is wrong with it."""

import re
from dataclasses import dataclass, field

from orchestrator.config.dotted_keys import enclosing_keys, is_within
from orchestrator.config.uris import redact_text, redact_uri
from trials.errors import InputError

_COMMAND_LINE = 0


class UnreadableError(Exception):
    """Says why the text cannot be read any further."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class SourceMap:
    file: str  # as the user typed it
    lines: dict[str, int]  # by dotted key; the empty key is the whole config
    has_lines: bool = True  # A dict's lines only put its errors in order.
    overrides_label: str = "--set"

    def mark_overridden(self, key: str, keep_inner: bool = False) -> None:
        if not keep_inner:
            self.lines = {other: line for other, line in self.lines.items() if not is_within(other, key)}
        self.lines[key] = _COMMAND_LINE

    def line(self, key: str) -> int:
        return next(self.lines[outer] for outer in [*enclosing_keys(key), ""] if outer in self.lines)

    def describe(self, key: str, message: str, written_at: str | None = None) -> str:
        line = self.line(written_at or key)
        place = f"{self.file}:{line}: " if self.has_lines else f"{self.file}: "
        place = f"{self.file}: {self.overrides_label} " if line == _COMMAND_LINE else place
        text = place + re.sub(r"\[\d+\]", "", redact_uri(key)) + f": {redact_text(message)}"
        return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


@dataclass
class ConfigErrors:
    """Collects every error, so that one run reports them all."""

    source_map: SourceMap
    warnings: list[str] = field(default_factory=list)
    first: str | None = None  # the first error's message, without its place
    _lines: dict[str, int] = field(default_factory=dict)  # message -> its line
    _failed: set[str] = field(default_factory=set)
    _muted: set[str] = field(default_factory=set)

    def add(self, key: str, message: str) -> None:
        keys = enclosing_keys(key)
        self._failed.update(keys)
        self.first = self.first or message
        if self._muted.isdisjoint(keys):
            self._lines[self.source_map.describe(key, message)] = self.source_map.line(key)

    def warn(self, key: str, message: str) -> None:
        self.warnings.append(self.source_map.describe(key, message))

    def mute(self, key: str) -> None:
        """Drops later errors at or under a key, which would only repeat one that is reported."""
        self._muted.add(key)

    def found_in(self, *keys: str) -> bool:
        return not self._failed.isdisjoint(keys)

    def scratch(self) -> "ConfigErrors":
        """Returns an empty collection, for a step whose errors are not the user's to see."""
        return ConfigErrors(SourceMap(self.source_map.file, {"": 1}))

    def raise_any(self) -> None:
        if self._lines:
            raise InputError("\n".join(sorted(self._lines, key=self._lines.__getitem__)))

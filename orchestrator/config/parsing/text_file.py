"""A config file's text, however an editor saved it."""

import codecs
import re
from pathlib import Path

from orchestrator.config.parsing.errors import UnreadableError

MAX_BYTES = 1_000_000
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Text copied from a web page has these in place of spaces, and YAML takes them for letters.
ODD_SPACES = "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000"
_BEFORE_VALUE = re.compile(r"^[\s-]*+(?:[\w.-]++\s*+:\s*)?")
_NOT_TEXT = "this is not a text file. Save the config as YAML in UTF-8"


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise UnreadableError("no such file") from None
    except IsADirectoryError:
        raise UnreadableError("this is a folder. Name a YAML file") from None
    except OSError as error:
        raise UnreadableError(f"cannot read the file: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise UnreadableError("the file is over 1 MB, the limit for a config")
    text = _decode(content)
    if "\0" in text:
        raise UnreadableError(_NOT_TEXT)
    return "\n".join(_tidy(line) for line in re.split(r"\r\r\n|\r\n|\r|\n", text))


def _tidy(line: str) -> str:
    # Joining files leaves byte-order marks on later lines too.
    line = line.lstrip("\ufeff").rstrip(f" \t{ODD_SPACES}")
    return _BEFORE_VALUE.sub(lambda start: re.sub(f"[{ODD_SPACES}]", " ", start[0]), line)


def _decode(content: bytes) -> str:
    for encoding in _likely_encodings(content):
        try:
            return content.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise UnreadableError(_NOT_TEXT)


def _likely_encodings(content: bytes) -> list[str]:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return [encoding]
    # A config starts with an ASCII character, whose other byte in UTF-16 is zero.
    if 0 in content[:2]:
        return ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    return ["utf-8", "cp1252"]

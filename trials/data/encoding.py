"""Names the encoding of a config or a data file."""

import re
import sys

import chardet

from trials.errors import SettingError

# Only a guess gives this one: the others show in a byte-order mark, or in the form of the bytes.
GUESSED_ENCODING = "cp1252"
MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
_ENCODINGS = ("ascii", "utf-8", "utf-16-le", "utf-16-be", *MARKED_ENCODINGS, GUESSED_ENCODING)
NON_ASCII_WORD = re.compile(r"[A-Za-z]*[^\x00-\x7f]\w*")
# These are UTF-8's Western accents, quotes and dashes. No text in Windows-1252 has such bytes in a row.
_PLAINLY_UTF_8 = re.compile(rb"\xc3[\xa0-\xbf\x9f\x80-\x84\x86-\x90]|\xe2[\x80\x82][\x80-\xbf]")


def detect_encoding(content: bytes) -> str:
    """Returns a codec's name. The content may end within a character, and need not be valid in the codec."""
    # Unlike charset-normalizer, chardet never takes valid UTF-8 for something else.
    found = chardet.detect(content, max_bytes=sys.maxsize, include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"
    return "utf-8" if encoding == GUESSED_ENCODING and _is_damaged_utf_8(content) else encoding


def _is_damaged_utf_8(content: bytes) -> bool:
    """Says whether the content is UTF-8 but for stray bytes, so that another codec would garble the rest."""
    valid = content.decode("utf-8", "ignore")
    characters, strays = len(valid) - len(valid.encode("ascii", "ignore")), len(content) - len(valid.encode())
    return characters >= strays > 0 or bool(_PLAINLY_UTF_8.search(content))


def checked_encoding(name: str, key: str = "data.encoding") -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        fix = f"Set {key} to one such as utf-8, cp1252 or shift_jis"
        raise SettingError(key, f"no text encoding named {name!r}. {fix}") from None
    return name

"""Names the encoding of a config or a data file."""

import sys

import chardet

from trials.errors import SettingError

# Only a guess gives this one: the others show in a byte-order mark, or in the form of the bytes.
GUESSED_ENCODING = "cp1252"
MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
_ENCODINGS = ("ascii", "utf-8", "utf-16-le", "utf-16-be", *MARKED_ENCODINGS, GUESSED_ENCODING)


def detect_encoding(content: bytes) -> str:
    """Returns a codec's name. The content may end within a character, and need not be valid in the codec."""
    # Unlike charset-normalizer, chardet never takes valid UTF-8 for something else.
    found = chardet.detect(content, max_bytes=sys.maxsize, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def checked_encoding(name: str, key: str = "data.encoding") -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        fix = f"Set {key} to one such as utf-8, cp1252 or shift_jis"
        raise SettingError(key, f"no text encoding named {name!r}. {fix}") from None
    return name

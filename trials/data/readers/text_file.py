"""Decodes a text file, however it was saved."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO, cast

from trials.data.errors import excerpt
from trials.data.table import Origin
from trials.errors import SettingError

HEAD_BYTES = 4096
CHUNK_CHARACTERS = 1 << 20
GZIP_MARK = b"\x1f\x8b"
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
NON_ASCII_WORD = re.compile(r"[A-Za-z]*[^\x00-\x7f]\w*")


class TextFile:
    """A file, maybe gzipped, read as text with `\\n` for every kind of line end."""

    def __init__(self, origin: Origin, encoding: str | None) -> None:
        self.origin = origin
        self.warnings: list[str] = []
        with self._open_bytes() as stream:
            head = stream.read(HEAD_BYTES)
        known = _marked_encoding(head) or _given_encoding(encoding) or _unmarked_utf16(head)
        self.head = head.decode(known or "utf-8", "replace")
        if _is_binary(self.head):
            raise origin.error("this is a binary file. Save the data as CSV, TSV, JSON Lines or Parquet.")
        self._encoding = known or "utf-8"
        if not known and self._is_windows_1252():
            self._fall_back_to_windows_1252()

    def lines(self) -> Iterator[str]:
        with self.open() as stream:
            yield from stream

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        try:
            with self._open_text("strict") as stream:
                yield stream
        except UnicodeError as error:
            raise self._undecodable() from error

    @contextmanager
    def _open_text(self, errors: str) -> Iterator[TextIO]:
        with self._open_bytes() as raw, io.TextIOWrapper(raw, self._encoding, errors) as stream:
            yield stream

    @contextmanager
    def _open_bytes(self) -> Iterator[IO[bytes]]:
        with io.BufferedReader(io.FileIO(self.origin.name)) as raw:
            compressed = raw.peek().startswith(GZIP_MARK)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if compressed else raw

    def _is_windows_1252(self) -> bool:
        """Whether most non-ASCII bytes are invalid UTF-8. A few invalid ones mean a damaged UTF-8 file."""
        invalid = non_ascii = 0
        with self._open_text("surrogateescape") as stream:
            while chunk := stream.read(CHUNK_CHARACTERS):
                if not chunk.isascii():
                    non_ascii += len(chunk) - len(chunk.encode("ascii", "ignore"))
                    invalid += len(UNDECODED_BYTE.findall(chunk))
        return 2 * invalid > non_ascii

    def _fall_back_to_windows_1252(self) -> None:
        self._encoding = "cp1252"
        # Other one-byte encodings cannot be told from this one, so show the user a word to judge.
        for number, line in enumerate(self.lines(), 1):
            if word := NON_ASCII_WORD.search(line):
                self.warnings.append(
                    f"{self.origin.line(number)}: the file is not UTF-8, and was read as Windows-1252, "
                    f"which gives {excerpt(word[0])}. If that is wrong, set data.encoding."
                )
                return

    def _undecodable(self) -> SettingError:
        with self._open_text("replace") as stream:
            number = next((number for number, line in enumerate(stream, 1) if "\ufffd" in line), 1)
        return self.origin.error(
            f"this line is not valid {self._encoding}. Save the file as UTF-8, or set data.encoding.",
            self.origin.line(number),
        )


def _marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def checked_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        fix = "Set data.encoding to one such as utf-8, cp1252 or shift_jis"
        raise SettingError("data.encoding", f"no text encoding named {name!r}. {fix}") from None
    return name


def _given_encoding(name: str | None) -> str | None:
    if name is None:
        return None
    # These two names leave the byte order to a mark, which this file lacks.
    return None if codecs.lookup(checked_encoding(name)).name in ("utf-16", "utf-32") else name


def _unmarked_utf16(head: bytes) -> str | None:
    """UTF-16 shows in the zero half of each ASCII character, of which any header has several."""
    if not re.search(rb"(?:[ -~]\0){4}", head):
        return None
    return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"


def _is_binary(head: str) -> bool:
    # A stray control character in a text is not enough.
    return len(CONTROL_CHARACTER.findall(head)) > max(3, len(head) / 20)

"""Streams a text file that may be gzipped, with `\\n` for every kind of line end."""

import codecs
import gzip
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse, islice
from typing import Any, TextIO

from trials.data.encoding import (
    GUESSED_ENCODING,
    MARKED_ENCODINGS,
    NON_ASCII_WORD,
    checked_encoding,
    detect_encoding,
)
from trials.data.errors import excerpt
from trials.data.table import Origin

BLOCK_BYTES = 4096
MAX_SAMPLE_BLOCKS = 256
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
UNDECODED = "\udcff"


class TextFile:
    def __init__(self, origin: Origin, encoding: str | None, gzipped: bool) -> None:
        self.origin = origin
        self.warnings: list[str] = []
        self._key = f"{origin.option_prefix}encoding"
        self._open: Any = partial(gzip.open if gzipped else open, origin.name)
        with self._open("rb") as stream:
            # Later ASCII blocks say nothing of the encoding, and the first accent may be anywhere.
            head = stream.read(BLOCK_BYTES)
            blocks = filterfalse(bytes.isascii, iter(partial(stream.read, BLOCK_BYTES), b""))
            sample = head + b"".join(islice(blocks, MAX_SAMPLE_BLOCKS))
        self._encoding = detect_encoding(sample)
        # The names utf-16 and utf-32 leave the byte order open, and a byte-order mark outranks any name.
        if encoding and codecs.lookup(checked_encoding(encoding, self._key)).name not in ("utf-16", "utf-32"):
            self._encoding = self._encoding if self._encoding in MARKED_ENCODINGS else encoding
        elif self._encoding == GUESSED_ENCODING:
            self._report_guess()
        self.head = head.decode(self._encoding, "replace")
        if len(CONTROL_CHARACTER.findall(self.head)) > max(3, len(self.head) / 20):
            raise origin.error(f"this is a binary file. Save it as CSV or Parquet, or set {self._key}.")

    def lines(self) -> Iterator[str]:
        with self.open() as stream:
            yield from stream

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        try:
            with self._open("rt", encoding=self._encoding) as stream:
                yield stream
        except UnicodeError as error:
            raise self._invalid() from error

    def _report_guess(self) -> None:
        """Shows the user a word to judge the guess by."""
        for number, line in enumerate(self.lines(), 1):
            if word := NON_ASCII_WORD.search(line):
                self.warnings.append(
                    f"{self.origin.line(number)}: the file is not UTF-8, and was read as Windows-1252, "
                    f"which gives {excerpt(word[0])}. If that is wrong, set {self._key}."
                )
                return

    def _invalid(self) -> Exception:
        # Scraped texts hold U+FFFD of their own, so the bad bytes need another mark.
        codecs.register_error("marked", lambda error: (UNDECODED, error.end))
        with self._open("rt", encoding=self._encoding, errors="marked") as stream:
            number = next((number for number, line in enumerate(stream, 1) if UNDECODED in line), 1)
        fix = f"Save the file as UTF-8, or set {self._key}."
        return self.origin.error(f"this line is not valid {self._encoding}. {fix}", self.origin.line(number))

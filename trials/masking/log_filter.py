"""Copies standard input to standard output without its secrets. It is the program behind `MaskedLog`.

The first line gives the secrets. It starts with each job, so it imports little.
"""

import contextlib
import json
import os
import signal

from trials.masking.known import Secrets

FLUSH = b"\0flush the log\0\n"  # It is answered on standard error, once all before it is written.
CHUNK_BYTES = 2**16
MAX_LINE_BYTES = 2**20


def main() -> None:
    # A batch system signals every process of a job, and their last words must still be written.
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)
    with open(0, "rb") as source:
        secrets, pending = Secrets(*json.loads(source.readline())), b""
        while chunk := source.read1(CHUNK_BYTES):
            *flushed, pending = (pending + chunk).split(FLUSH)
            for text in flushed:
                _write(1, _masked(text, secrets))
                _write(2, b"\n")
            # A secret may be cut in two by the end of a read, so only whole lines are written.
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            lines, pending = _masked(pending[:end], secrets), pending[end:]
            if len(pending) > MAX_LINE_BYTES:
                long_line = _masked(pending, secrets)
                lines, pending = lines + long_line[:-CHUNK_BYTES], long_line[-CHUNK_BYTES:]
            _write(1, lines)
        _write(1, _masked(pending, secrets))


def _masked(content: bytes, secrets: Secrets) -> bytes:
    return secrets.mask(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _write(descriptor: int, content: bytes) -> None:
    with contextlib.suppress(OSError):  # On a full disk the writers must go on, and report that themselves.
        while content:
            content = content[os.write(descriptor, content) :]

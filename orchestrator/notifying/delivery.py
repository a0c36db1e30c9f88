"""Hands a message to the sender's process, and waits for it no longer than a stop can afford."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from orchestrator.notifying import sender
from orchestrator.notifying.messages import Message

MAX_SECONDS, MAX_SECONDS_IN_A_STOP = sender.MAX_SECONDS, 3
POLL_SECONDS = 0.02


class Delivery:
    def __init__(self, urls: Sequence[str], if_killed: Message) -> None:
        """`if_killed` is sent if this process ends before it has called `send` or `close`."""
        self._urls = urls
        self._process = subprocess.Popen(
            [sys.executable, "-P", sender.__file__],
            bufsize=0,  # A fork of this process must have nothing to flush.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # The logs of Apprise and of urllib3 quote tokens.
            start_new_session=True,
        )
        self._write([list(urls), vars(if_killed)])

    def send(self, message: Message, is_stopping: Callable[[], bool]) -> list[str]:
        """Returns a warning for each URL that has not taken the message. None quotes its URL."""
        began, limit = time.monotonic(), MAX_SECONDS
        self._write(vars(message))
        while self._process.poll() is None and time.monotonic() - began < limit:
            limit = MAX_SECONDS_IN_A_STOP if is_stopping() else MAX_SECONDS
            time.sleep(POLL_SECONDS)
        is_late = self._process.poll() is None
        self._process.kill()
        assert self._process.stdout is not None
        taken = dict(map(json.loads, self._process.stdout.read().splitlines()))
        late, refused = f"did not answer within {limit} seconds", "did not take the message"
        return [
            f"notify: {self._name(index)} {late if is_late and index not in taken else refused}. "
            "To see why, run `apprise -vv -b test URL`"
            for index in range(len(self._urls))
            if not taken.get(index)
        ]

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _write(self, value: object) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # `send` warns of a sender that has died.
            self._process.stdin.write(f"{json.dumps(value)}\n".encode())

    def _name(self, index: int) -> str:
        scheme = re.match(r"\w+://", self._urls[index])
        return f"URL {index + 1}" + (f" ({scheme[0]})" if scheme else "")

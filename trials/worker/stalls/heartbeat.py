"""Lets a job's process show that it makes progress, and give its stack when it is asked to."""

import contextlib
import faulthandler
import functools
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

BEAT = b"\0"  # No stack holds this byte, so the two share a socket.
STACK_SIGNAL = signal.SIGUSR2
SECONDS_BETWEEN_BEATS = 0.1

Method = Callable[..., Any]


class Heartbeat:
    """Writes single bytes without waiting, so that any thread or data-loader worker may beat."""

    def __init__(self, pipe: Connection) -> None:
        self._socket = socket.socket(fileno=os.dup(pipe.fileno()))
        self._socket.setblocking(True)  # A script's default timeout would change the pipe's mode too.
        self._sent_at = -math.inf

    def beat(self) -> None:
        if (now := time.monotonic()) - self._sent_at > SECONDS_BETWEEN_BEATS:
            self._sent_at = now
            with contextlib.suppress(OSError):
                self._socket.send(BEAT, socket.MSG_DONTWAIT)

    def start(self) -> None:
        # The handler is C code, so it answers even if the job hangs with the GIL held.
        faulthandler.register(STACK_SIGNAL, self._socket)
        self._beat_at_work()
        self.beat()

    def _beat_at_work(self) -> None:
        from torch.utils.data import BatchSampler
        from tqdm.std import tqdm
        from transformers import PreTrainedTokenizerBase, StoppingCriteriaList

        from trials.batching.memory.oom_guard import OomGuard

        for owner, name, beating in (
            (OomGuard, "run", self._after_each_call),  # a micro-batch of training, a probe or scoring
            (StoppingCriteriaList, "__call__", self._after_each_call),  # a token of `generate`
            (PreTrainedTokenizerBase, "__call__", self._after_each_call),  # a script's loop over texts
            (BatchSampler, "__iter__", self._at_each_item),  # a script's loop over a DataLoader
            (tqdm, "__iter__", self._at_each_item),  # Hidden bars count too.
            (tqdm, "update", self._at_each_step),
        ):
            method = getattr(owner, name)
            setattr(owner, name, functools.wraps(method)(beating(method)))

    def _after_each_call(self, method: Method) -> Method:
        def call_and_beat(*arguments: Any, **options: Any) -> Any:
            try:
                return method(*arguments, **options)
            finally:
                self.beat()

        return call_and_beat

    def _at_each_item(self, iterate: Method) -> Method:
        def iterate_and_beat(items: Any) -> Iterator[Any]:
            for item in iterate(items):
                self.beat()
                yield item

        return iterate_and_beat

    def _at_each_step(self, update: Method) -> Method:
        def update_and_beat(bar: Any, n: Any = 1) -> Any:
            if n:
                self.beat()
            return update(bar, n)

        return update_and_beat

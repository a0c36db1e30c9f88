"""Times the steps of several Trainers, which take turns so that a busy machine slows all alike."""

import ctypes
import platform
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

UNTIMED_STEPS = 2
M_ARENA_MAX = -8


def wall_clock(device: str) -> float:
    """Returns the time at which the device has done all that it was given."""
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def step_seconds(trainers: Sequence[Trainer], device: str) -> list[list[float]]:
    """Runs the Trainers, and returns the time of each one's steps: CPU time on the CPU, and else the wall."""
    if platform.libc_ver()[0] == "glibc":  # Threads would get heaps that behave unlike a script's.
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    ring: list[_Turn] = []
    turns = [_Turn(ring, device) for _ in trainers]
    for trainer, turn in zip(trainers, turns, strict=True):
        trainer.add_callback(turn)
    with ThreadPoolExecutor(len(turns)) as threads:
        list(threads.map(_Turn.train, turns, trainers))
    return [turn.seconds for turn in turns]


class _Turn(TrainerCallback):
    """Lets one contender's thread run only while it holds the turn, and hands that on after each step."""

    def __init__(self, ring: list["_Turn"], device: str) -> None:
        self.seconds: list[float] = []
        self.signal = threading.Semaphore(0 if ring else 1)
        self._ring, self._device = ring, device
        ring.append(self)

    def train(self, trainer: Trainer) -> None:
        self._wait()
        try:
            trainer.train()
        finally:
            following = self._following()
            self._ring.remove(self)
            following.signal.release()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(self._now() - self._began)
        random_state = torch.get_rng_state()
        self._following().signal.release()
        self._wait()
        torch.set_rng_state(random_state)

    def _following(self) -> "_Turn":
        return self._ring[(self._ring.index(self) + 1) % len(self._ring)]

    def _wait(self) -> None:
        self.signal.acquire()
        self._began = self._now()

    def _now(self) -> float:
        return time.process_time() if self._device == "cpu" else wall_clock(self._device)

"""Runs work that may run out of memory, and cleans up after it."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from trials.batching.memory import oom
from trials.batching.memory.device import DeviceMemory

Result = TypeVar("Result")
MAX_CAUSE_LENGTH = 240


@dataclass(frozen=True)
class OomFailure:
    """An attempt that ran out of memory, or seemed to."""

    error: Exception
    certain: bool

    @property
    def text(self) -> str:
        return " ".join(str(self.error).split())[:MAX_CAUSE_LENGTH] or type(self.error).__name__


class OomGuard:
    def __init__(self, memory: DeviceMemory) -> None:
        self.memory = memory
        self.oom_count = 0
        self.last_shortage: OomFailure | None = None
        self.was_forewarned = False  # whether an attempt was left out because it is known to fail

    def run(self, work: Callable[[], Result]) -> Result | OomFailure:
        """The work's result under the memory limit, or the shortage that it met. Other errors pass."""
        # A caller may be handling an earlier OOM, to which Python chains every new error.
        being_handled = sys.exception()
        try:
            with self.memory.counting():
                return work()
        except Exception as error:
            for link in oom.causes(error):
                if link.__context__ is being_handled:
                    link.__context__ = None
            fault = oom.classify(error)
            if fault not in (oom.ErrorKind.OUT_OF_MEMORY, oom.ErrorKind.SUSPECTED):
                raise
            # The frames of the traceback hold the attempt's tensors.
            for link in oom.causes(error):
                traceback.clear_frames(link.__traceback__)
            shortage = OomFailure(error, certain=fault is oom.ErrorKind.OUT_OF_MEMORY)
        self.memory.release()
        if not shortage.certain and not oom.device_works(self.memory.device):
            raise shortage.error
        _forget_frames(shortage.error)
        self.oom_count += 1
        self.last_shortage = shortage
        return shortage

    def cause(self, nothing_fits: bool) -> str:
        """Why more does not fit. An error that only looked like memory is raised if no size cures it."""
        if self.last_shortage is None and self.was_forewarned:
            return "an earlier trial ran out of memory with more"
        if self.last_shortage is None:
            return "the host's free RAM would not hold more"
        if nothing_fits and not self.last_shortage.certain:
            raise self.last_shortage.error
        return self.last_shortage.text


def _forget_frames(error: Exception) -> None:
    """A kept traceback also keeps its callers' frames, with their batches and predictions."""
    for link in oom.causes(error):
        link.add_note("First raised at:\n" + "".join(traceback.format_tb(link.__traceback__)))
        link.__traceback__ = None

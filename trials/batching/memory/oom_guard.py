"""Runs work that may run out of memory, and cleans up after it."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from trials.batching.memory import oom
from trials.batching.memory.device import DeviceMemory
from trials.batching.memory.share import SHARE

Result = TypeVar("Result")
MAX_CAUSE_LENGTH = 240


@dataclass(frozen=True)
class OomFailure:
    """Holds an out-of-memory error, or with `certain` false, an error that may be one."""

    error: Exception
    certain: bool

    @property
    def text(self) -> str:
        return " ".join(str(self.error).split())[:MAX_CAUSE_LENGTH] or type(self.error).__name__


class OomGuard:
    def __init__(self, memory: DeviceMemory) -> None:
        self.memory = memory
        self.oom_count = 0
        self.last_failure: OomFailure | None = None
        self.skipped_known_failure = False  # It is set when a cached measurement replaces a probe.

    def run(self, work: Callable[[], Result]) -> Result | OomFailure:
        """Runs `work` under the memory limit, and returns its result or its OOM. Other errors propagate."""
        # A caller may be handling an earlier OOM, to which Python chains every new error.
        being_handled = sys.exception()
        try:
            with self.memory.counting():
                return work()
        except Exception as error:
            for link in oom.causes(error):
                if link.__context__ is being_handled:
                    link.__context__ = None
            kind = oom.classify(error)
            if kind not in oom.RETRYABLE:
                raise
            # The frames of the traceback hold the failed work's tensors.
            for link in oom.causes(error):
                traceback.clear_frames(link.__traceback__)
            failure = OomFailure(error, certain=kind is oom.ErrorKind.OUT_OF_MEMORY)
        self.memory.release()
        if not failure.certain and not oom.device_works(self.memory.device):
            raise failure.error
        SHARE.on_oom(failure.error)
        # A stored traceback would also keep its callers' frames, with their batches and predictions.
        for link in oom.causes(failure.error):
            link.add_note("First raised at:\n" + "".join(traceback.format_tb(link.__traceback__)))
            link.__traceback__ = None
        self.oom_count += 1
        self.last_failure = failure
        return failure

    def cause(self, nothing_fits: bool) -> str:
        """Returns why more rows do not fit. If no size cures a suspected OOM, it raises that error."""
        if self.last_failure is None and self.skipped_known_failure:
            return "an earlier trial ran out of memory with more"
        if self.last_failure is None:
            return "the host's free RAM would not hold more"
        if nothing_fits and not self.last_failure.certain:
            raise self.last_failure.error
        return self.last_failure.text

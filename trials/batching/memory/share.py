"""Keeps this process within its share of a GPU, without letting the share decide any micro-batch."""

import math
import sys

import psutil  # accelerate depends on it.
import torch

from trials.batching.memory import oom
from trials.units import MB

# A process's CUDA context and library workspaces lie outside torch's allocator.
CUDA_CONTEXT_BYTES = 700 * MB
# Later batches and the allocator's fragments take more than the peak so far.
HEADROOM = 1.25


class ShareOutgrown(BaseException):
    """Stands in for an OOM that the whole GPU might not have had. It is no `Exception`, so none retries."""


class Share:
    """Has the whole device until `start`. A logical GPU is as large as the limit, or else as the RAM."""

    def __init__(self) -> None:
        self.fraction = 1.0
        self._limit: int | None = None
        self._is_cuda = False
        self._peak = 0

    def start(self, fraction: float, limit: int | None) -> None:
        """Starts CUDA only for a fraction below 1, since a script may want to configure it first."""
        self._is_cuda, self._limit, self._peak = torch.cuda.is_available(), limit, 0
        self.resize(fraction)

    @property
    def device_bytes(self) -> int:
        if self._is_cuda:
            return torch.cuda.get_device_properties(0).total_memory
        return self._limit or psutil.virtual_memory().total

    def resize(self, fraction: float) -> None:
        before, self.fraction = self.fraction, fraction
        if self._is_cuda and fraction != before:
            self._observe_cuda()
            torch.cuda.empty_cache()  # The fraction bounds only new reservations.
            torch.cuda.set_per_process_memory_fraction(self._allowed_bytes / self.device_bytes, 0)

    def within(self, limit: int | None) -> int | None:
        """Returns the lower of `limit` and the bytes that the share leaves for tensors."""
        if self.fraction >= 1:
            return limit
        cap = max(0, int(self.device_bytes * self.fraction) - self._context_bytes)
        return min(cap, limit or cap)

    def observe(self, peak_bytes: int) -> None:
        self._peak = max(self._peak, peak_bytes)

    def needed_bytes(self) -> int:
        """Returns how much of the device would let this process do again all that it has done so far."""
        self._observe_cuda()
        tensors = min(math.ceil(self._peak * HEADROOM), self._alone_bytes)
        return min(tensors + self._context_bytes, self.device_bytes)

    def may_have_caused(self, error: BaseException) -> bool:
        """Returns whether the error is an OOM, and the process has less memory than it would have alone."""
        if self.fraction >= 1 or oom.classify(error) not in oom.RETRYABLE:
            return False
        room = self._allowed_bytes
        if self._is_cuda:  # A neighbour's context may be larger than is assumed.
            try:
                room = min(room, torch.cuda.mem_get_info(0)[0] + torch.cuda.memory_reserved(0))
            except RuntimeError:  # There is no room even for the context.
                return True
        return room < self._alone_bytes

    def on_oom(self, error: BaseException) -> None:
        self.raise_if_outgrown(error)
        self.observe(sys.maxsize)  # It would have run out of memory alone too, so it needs all of it.

    def raise_if_outgrown(self, error: BaseException) -> None:
        """Call this before carrying on in another way after an error."""
        if self.may_have_caused(error):
            raise ShareOutgrown from error

    @property
    def _alone_bytes(self) -> int:
        return min(self._limit or sys.maxsize, self.device_bytes)

    @property
    def _allowed_bytes(self) -> int:
        return self.within(self._alone_bytes) or 0

    @property
    def _context_bytes(self) -> int:
        return CUDA_CONTEXT_BYTES if self._is_cuda else 0

    def _observe_cuda(self) -> None:
        if self._is_cuda:
            self.observe(torch.cuda.max_memory_reserved(0))


# Like torch's memory fraction, it holds for the whole process, and so for every Trainer and generator in it.
SHARE = Share()

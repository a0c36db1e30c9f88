"""Limits, measures and releases the memory of one device."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from accelerate.utils.memory import clear_device_cache

from trials.batching.memory.cpu_tracker import LiveTensors
from trials.batching.memory.host_ram import free_ram, has_process_limit
from trials.batching.memory.share import SHARE
from trials.batching.patching import replaced
from trials.units import parse_bytes

Residents = Callable[[], Iterable[torch.Tensor]]

# These are shares of the free RAM. A tensor is counted after it is allocated, so the last needs a margin.
RAM_FOR_PROBES = 0.5
RAM_FOR_ONE_TENSOR = 0.4
# A probe that may be larger than this takes seconds on a CPU.
COSTLY_PROBE_BYTES = 10**9


class DeviceMemory:
    """Represents a device whose allocator raises when it is full, and on which no limit is set."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def limited(self) -> AbstractContextManager[object]:
        """Returns a context that applies the limit to a whole run."""
        return nullcontext()

    def counting(self) -> AbstractContextManager[object]:
        """Returns a context for work that a GPU would hold in its own memory."""
        return nullcontext()

    def probing(self) -> AbstractContextManager[object]:
        """Returns a context for work that is meant to reach the limit."""
        return nullcontext()

    def measuring(self) -> AbstractContextManager[object]:
        """Returns a context in which the peak is measured, even where that costs time."""
        return nullcontext()

    def safe_growth(self) -> float:
        """Returns the factor by which the last probe can grow without risking a kill by the kernel."""
        return sys.maxsize

    def surely_fits(self, growth: float) -> bool:
        """Returns whether `growth` times the last probe is certain to fit, and too costly to try."""
        return False

    def peak_bytes(self) -> int | None:
        return None

    def release(self) -> None:
        clear_device_cache(garbage_collection=True)


class CudaMemory(DeviceMemory):
    def __init__(self, device: torch.device, limit: int | None) -> None:
        super().__init__(device)
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._limit = limit
        self._peak = 0

    @contextmanager
    def limited(self) -> Iterator[None]:
        if self._limit is None:
            yield
            return
        before = torch.cuda.get_per_process_memory_fraction(self._index)
        fraction = self._limit / torch.cuda.get_device_properties(self._index).total_memory
        if fraction < before:
            torch.cuda.empty_cache()  # The fraction bounds only new reservations.
        torch.cuda.set_per_process_memory_fraction(min(fraction, before), self._index)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self._index)

    @contextmanager
    def probing(self) -> Iterator[None]:
        self.peak_bytes()
        yield
        # Failed probes fill the device, and would hide the run's own peak from us and from Trainer.
        SHARE.observe(torch.cuda.max_memory_reserved(self._index))
        self.release()
        torch.cuda.reset_peak_memory_stats(self._index)

    def peak_bytes(self) -> int:
        self._peak = max(self._peak, torch.cuda.max_memory_reserved(self._index))
        return self._peak


class CpuMemory(DeviceMemory):
    """Enforces a limit by counting tensors. That slows a step, so without a limit it counts few steps."""

    def __init__(self, device: torch.device, limit: int | None, residents: Residents) -> None:
        super().__init__(device)
        self._limit = limit
        self._residents = residents
        self._tensors = LiveTensors()
        self._tensors.limit = limit
        self._is_measuring = False
        self._free_ram = 0
        self._live_before = 0
        self._is_recording = True
        self._peak = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        tensors = self._tensors
        if tensors.limit is None and not self._is_measuring:
            yield
            return
        tensors.hold(self._residents())
        tensors.peak = tensors.largest = 0
        self._live_before = tensors.live
        with tensors, replaced(tensors, "limit", SHARE.within(tensors.limit)):
            yield
        SHARE.observe(tensors.peak)
        if self._is_recording:
            self._peak = max(self._peak, tensors.peak)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with replaced(self, "_is_measuring", True):
            yield

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Gives the probes a limit of their own, because the kernel kills a process that outgrows the RAM."""
        tensors = self._tensors
        tensors.hold(self._residents())
        self._free_ram = free_ram()
        ceiling = tensors.live + int(self._free_ram * RAM_FOR_PROBES)
        before = tensors.limit, tensors.limit_name
        if self._limit is None or ceiling < self._limit:
            tensors.limit, tensors.limit_name = ceiling, "the free RAM's safe share"
        try:
            with replaced(self, "_is_recording", False):
                yield
        finally:
            tensors.limit, tensors.limit_name = before

    def safe_growth(self) -> float:
        return self._free_ram * RAM_FOR_ONE_TENSOR / max(self._tensors.largest, 1)

    def surely_fits(self, growth: float) -> bool:
        # Memory grows at most linearly with the rows. If it grows faster, half of the RAM is still free.
        most = (self._tensors.peak - self._live_before) * growth
        is_ample = self._limit is None and most < self._free_ram * RAM_FOR_PROBES
        return is_ample and most > COSTLY_PROBE_BYTES and not has_process_limit()

    def peak_bytes(self) -> int | None:
        return self._peak or None


def device_memory(device: torch.device, limit: int | str | None, residents: Residents) -> DeviceMemory:
    """Returns the memory of `device`. `residents` yields what stays allocated, such as the weights."""
    limit = None if limit is None else parse_bytes(limit)
    if device.type == "cpu":
        return CpuMemory(device, limit, residents)
    if device.type == "cuda":
        return CudaMemory(device, limit)
    if limit is not None:
        raise ValueError(f"A memory limit works on CUDA and on the CPU, not on {device.type}. Remove it.")
    return DeviceMemory(device)

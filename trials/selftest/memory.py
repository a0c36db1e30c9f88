"""Reads a device's memory in the same way on a GPU and on the CPU."""

import gc
from typing import Any, Self

import psutil
import torch

from trials.batching.memory.cpu_tracker import LiveTensors


class _CudaTensors:
    def __enter__(self) -> Self:
        torch.cuda.reset_peak_memory_stats()
        return self

    def __exit__(self, *_: object) -> None:
        self.live, self.peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        self.peak_reserved = torch.cuda.max_memory_reserved()


class _CpuTensors(LiveTensors):
    @property
    def peak_reserved(self) -> int:
        return self.peak


def tensor_meter(device: str) -> Any:
    """Returns a context after which `live`, `peak` and `peak_reserved` hold the tensors' bytes."""
    release()
    return _CudaTensors() if device == "cuda" else _CpuTensors()


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()  # It does nothing until CUDA has started.


def used_bytes(device: str) -> int:
    """Returns what all processes hold of the GPU, or what this one's children hold of the host's memory."""
    if device == "cpu":
        return sum(each.memory_info().rss for each in psutil.Process().children(recursive=True))
    free, total = torch.cuda.mem_get_info()
    return total - free

"""Counts the bytes of live CPU tensors, so that a CPU can simulate a small GPU."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from trials.batching.private_torch import TorchDispatchMode, may_allocate
from trials.units import MB


class LiveTensors(TorchDispatchMode):
    """Counts what each operator allocates while it is entered, and raises an OOM error above `limit`."""

    def __init__(self) -> None:
        super().__init__()
        self.limit: int | None = None
        self.limit_name = "the limit"
        self.live = 0
        self.peak = 0
        self.largest = 0  # This is the largest single allocation.
        self._watched: dict[int, weakref.ref[Any]] = {}

    def hold(self, tensors: Iterable[torch.Tensor]) -> None:
        """Counts tensors that were allocated elsewhere, for as long as they live."""
        for tensor in tensors:
            self._watch(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if may_allocate(func):
            outputs = result if isinstance(result, tuple | list) else (result,)
            added = sum(self._watch(output) for output in outputs if isinstance(output, torch.Tensor))
            self.largest = max(self.largest, added)
            if self.limit is not None and self.live > self.limit:
                raise torch.OutOfMemoryError(
                    f"CPU out of memory: {self.live / MB:.1f} MB of live tensors, "
                    f"over {self.limit_name} of {self.limit / MB:.1f} MB"
                )
            self.peak = max(self.peak, self.live)
        return result

    def _watch(self, tensor: torch.Tensor) -> int:
        if tensor.layout is not torch.strided or not tensor.is_cpu:
            return 0
        # torch keeps one Python object for a storage until the storage itself dies.
        storage = tensor.untyped_storage()
        key, size = id(storage), storage.nbytes()
        if key in self._watched:
            return 0

        def freed(_: object) -> None:
            del self._watched[key]
            self.live -= size

        self._watched[key] = weakref.ref(storage, freed)
        self.live += size
        return size

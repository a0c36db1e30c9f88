"""Tells running out of memory from other errors."""

from collections.abc import Iterator
from enum import Enum, auto

import torch


class ErrorKind(Enum):
    OUT_OF_MEMORY = auto()
    SUSPECTED = auto()  # may be memory: retry if the device still works
    NEEDS_RESTART = auto()  # memory, but the processes cannot go on
    POISONED = auto()  # the device's context is lost


# In order of precedence. Every fragment of an entry must be in the lower-case text.
_WORDINGS: dict[ErrorKind, list[tuple[str, ...]]] = {
    ErrorKind.POISONED: [
        ("device-side assert triggered",),
        ("illegal memory access",),
        ("unspecified launch failure",),
        ("misaligned address",),
        ("uncorrectable ecc error",),
    ],
    ErrorKind.NEEDS_RESTART: [
        ("cuda failure", "out of memory"),
        ("killed due to the node running low on memory",),
    ],
    ErrorKind.OUT_OF_MEMORY: [
        ("cuda out of memory",),
        ("cuda error: out of memory",),
        ("cuda driver error: out of memory",),
        ("cudnn_status_alloc_failed",),
        ("cudnn_status_", "_allocation_failed"),
        ("hip out of memory",),
        ("mps backend out of memory",),
        ("xpu out of memory",),
        ("defaultcpuallocator: can't allocate memory",),
        ("defaultcpuallocator: not enough memory",),
        ("std::bad_alloc",),
    ],
    ErrorKind.SUSPECTED: [
        ("cublas_status_alloc_failed",),
        ("cublas_status_not_initialized",),
        ("cudnn_status_not_supported",),
        ("unable to find a valid cudnn algorithm",),
        ("nvml_success == r internal assert failed",),
    ],
}


def classify(error: BaseException) -> ErrorKind | None:
    """The kind of fault behind an error or its causes, or None if it has nothing to do with memory."""
    chain = list(causes(error))
    texts = [str(link).lower() for link in chain]
    out_of_memory_type = any(isinstance(link, MemoryError | torch.OutOfMemoryError) for link in chain)
    for fault, wordings in _WORDINGS.items():
        if any(all(part in text for part in wording) for wording in wordings for text in texts):
            return fault
        if fault is ErrorKind.OUT_OF_MEMORY and out_of_memory_type:
            return fault
    return None


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then each one that led to it."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)


def device_works(device: torch.device) -> bool:
    """Whether a tiny matrix product still runs. After a device-side assert, nothing does."""
    try:
        square = torch.ones(2, 2, device=device)
        return (square @ square).sum().item() == 8
    except RuntimeError:
        return False

"""Tells out-of-memory (OOM) errors from other errors."""

import re
from collections.abc import Iterator
from enum import Enum, auto

import torch


class ErrorKind(Enum):
    OUT_OF_MEMORY = auto()
    SUSPECTED = auto()  # It may be an out-of-memory error, so retry if the device still works.
    NEEDS_RESTART = auto()  # It is an out-of-memory error that the processes do not survive.
    POISONED = auto()  # The device's context is lost.


RETRYABLE = ErrorKind.OUT_OF_MEMORY, ErrorKind.SUSPECTED
# These libraries raise a plain RuntimeError, so only the text tells. An earlier kind takes precedence.
_PATTERNS = {
    ErrorKind.POISONED: [
        "device-side assert triggered",
        "illegal memory access",
        "unspecified launch failure",
        "misaligned address",
        "uncorrectable ecc error",
    ],
    ErrorKind.NEEDS_RESTART: [
        "cuda failure.*out of memory|out of memory.*cuda failure",
        "killed due to the node running low on memory",
    ],
    ErrorKind.OUT_OF_MEMORY: [
        "(cuda|hip|mps backend|xpu)( error:| driver error:)? out of memory",
        "triton error.{0,60}out of memory",
        "(cuda_error|hiperror|cudaerror)_?(out_?of_?memory|memoryallocation)",
        "cudnn_status_(alloc_failed|.*allocation_failed)",
        "defaultcpuallocator: (can't allocate|not enough) memory",
        "std::bad_alloc",
    ],
    ErrorKind.SUSPECTED: [
        "cublas_status_(alloc_failed|not_initialized)",
        "cudnn_status_not_supported",
        "unable to find a valid cudnn algorithm",
        "nvml_success == r internal assert failed",
    ],
}


def classify(error: BaseException) -> ErrorKind | None:
    """Returns the kind of an error or of its causes, or None if it has nothing to do with memory."""
    chain = list(causes(error))
    has_oom_type = any(isinstance(link, MemoryError | torch.OutOfMemoryError) for link in chain)
    for kind, patterns in _PATTERNS.items():
        matches = any(re.search("|".join(patterns), str(link).lower(), re.DOTALL) for link in chain)
        if matches or (kind is ErrorKind.OUT_OF_MEMORY and has_oom_type):
            return kind
    return None


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, then each one that led to it."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)


def device_works(device: torch.device) -> bool:
    """Returns whether a tiny matrix product still runs. After a device-side assert, nothing does."""
    try:
        square = torch.ones(2, 2, device=device)
        return (square @ square).sum().item() == 8
    except RuntimeError:
        return False

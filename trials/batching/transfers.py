"""Moves tensors between the host and the device, and waits for the device as seldom as it can.

Reading a device's tensor, or a blocking copy in either direction, waits for all the work that is queued.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import recursively_apply, send_to_device
from torch.utils.weak import WeakIdKeyDictionary

from trials.batching.private_torch import write_count

# A copy to the host that does not wait takes pinned memory, which torch never gives back.
MAX_PINNED_BYTES = 2**20
_HOST_COPIES = WeakIdKeyDictionary()


def copies_in_order(device: torch.device) -> bool:
    """Returns whether a non-blocking copy is known to be safe, because later work queues up behind it."""
    return device.type in ("cuda", "cpu")


def copy_to_count(tensor: torch.Tensor) -> torch.Tensor | None:
    """Copies a collator's tensor, whose buffer it may fill again. Nothing counts images or features."""
    may_be_counted = tensor.is_cpu and (tensor.ndim < 3 or not tensor.is_floating_point())
    return tensor.detach().clone() if may_be_counted else None


def note_host_copy(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    """Remembers that a device's tensor has the values of `copy`, until either is written to."""
    if tensor.is_cpu or tensor.is_inference() or copy.is_inference():  # Those count no writes.
        return
    if copy.is_cpu and (tensor.shape, tensor.dtype) == (copy.shape, copy.dtype):
        _HOST_COPIES[tensor] = copy, write_count(tensor), write_count(copy)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's values on the host if they are known, and else the tensor itself."""
    if tensor.is_cpu or tensor not in _HOST_COPIES:
        return tensor
    copy, *counts = _HOST_COPIES[tensor]
    return copy if counts == [write_count(tensor), write_count(copy)] else tensor


def to_device(inputs: Any, device: torch.device) -> Any:
    """Sends a batch, and notes the values of its named tensors that come from the host."""
    sent = send_to_device(inputs, device, non_blocking=copies_in_order(device))
    for name, each in inputs.items() if isinstance(inputs, Mapping) else ():
        if torch.is_tensor(each):
            note_host_copy(sent[name], each)
    return sent


def take_rows(tensor: torch.Tensor, rows: Sequence[int], width: int | None = None) -> torch.Tensor:
    """Returns `tensor[rows, :width]`. Indexing by the list itself would send it with a blocking copy."""
    index = torch.tensor(rows, dtype=torch.long)
    columns = () if width is None else (slice(width),)
    taken = tensor[index.to(tensor.device, non_blocking=copies_in_order(tensor.device)), *columns]
    if (copy := host_copy(tensor)) is not tensor:
        note_host_copy(taken, copy[index, *columns])
    return taken


def begin_copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy that may be read only after a later blocking copy from the same device."""
    is_plain = tensor.layout is torch.strided and tensor.is_contiguous()
    is_small = is_plain and tensor.nbytes <= MAX_PINNED_BYTES
    return tensor.to("cpu", copy=True, non_blocking=is_small and copies_in_order(tensor.device))


def to_host(node: Any) -> Any:
    """Copies all nested tensors to the CPU. CPU tensors are copied too, so that the limit ignores them."""
    last: dict[torch.device, torch.Tensor] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel():  # An empty copy would not wait.
            last[tensor.device] = tensor
        return tensor

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        is_last = last.get(tensor.device) is tensor
        return tensor.to("cpu", copy=True) if is_last else begin_copy_to_host(tensor)

    recursively_apply(note, node)
    return recursively_apply(copy, node)

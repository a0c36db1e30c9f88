"""Connects a team's processes. After any error here, the connections can no longer be used."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

# Most messages fit in one frame, and so in one round.
FRAME_BYTES, HEADER_BYTES = 1024, 8
BUCKET_BYTES = 16 * 2**20
# A rank may be busy, as with a checkpoint. One that dies closes its sockets, which is seen at once.
MESSAGE_TIMEOUT = timedelta(minutes=30)  # or the store's, if that is longer
# A transfer starts only when all ranks have arrived. NCCL may not notice a dead rank by itself.
TRANSFER_TIMEOUT = timedelta(minutes=2)


class Collectives:
    """Runs collectives in groups of its own, because accelerate takes a default group for a DDP launch.

    Messages always go over gloo, so that a rank whose GPU is lost can still report it.
    """

    _messages: Any
    _tensors: Any

    def __init__(self, rank: int, size: int, store: Any, device: torch.device) -> None:
        self._rank, self._size = rank, size
        name = f"team{store.add(f'teams-joined/{rank}', 1)}"  # A store may serve several teams in turn.
        self._messages = distributed.ProcessGroupGloo(
            distributed.PrefixStore(f"{name}/gloo", store), rank, size, store.timeout
        )
        self._messages.set_timeout(max(MESSAGE_TIMEOUT, store.timeout))
        self._tensors = self._messages
        if device.type == "cuda":
            nccl = distributed.ProcessGroupNCCL
            self._tensors = nccl(distributed.PrefixStore(f"{name}/nccl", store), rank, size, nccl.Options())
        # NCCL allocates at its first use. That and the bucket must be in place before memory is probed.
        self._bucket = torch.empty(BUCKET_BYTES, dtype=torch.uint8, device=device)
        self.all_reduce([torch.zeros(1, device=device)])

    def gather(self, message: bytes) -> list[bytes]:
        """Returns every rank's message."""
        capacity = FRAME_BYTES - HEADER_BYTES
        frame = len(message).to_bytes(HEADER_BYTES) + message[:capacity].ljust(capacity)
        frames = torch.empty(self._size, FRAME_BYTES, dtype=torch.uint8)
        self._messages.allgather([list(frames)], [_as_tensor(frame)]).wait()
        messages = []
        for rank, received in enumerate(each.tobytes() for each in frames.numpy()):
            length = int.from_bytes(received[:HEADER_BYTES])
            if length <= capacity:
                messages.append(received[HEADER_BYTES:][:length])
                continue
            whole = _as_tensor(message) if rank == self._rank else torch.empty(length, dtype=torch.uint8)
            self._messages.broadcast(whole, rank).wait()
            messages.append(whole.numpy().tobytes())
        return messages

    def all_reduce(self, tensors: Sequence[torch.Tensor]) -> None:
        self._in_buckets(tensors, lambda flat: self._tensors.allreduce([flat]).wait(TRANSFER_TIMEOUT))

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        self._in_buckets(
            tensors, lambda flat: self._tensors.broadcast(flat.view(torch.uint8), 0).wait(TRANSFER_TIMEOUT)
        )

    def close(self) -> None:
        if self._tensors is not self._messages:
            self._tensors.abort()
        # gloo closes its sockets only when the group is freed, so no local name may ever hold one.
        self._messages = self._tensors = None

    @torch.no_grad()
    def _in_buckets(self, tensors: Sequence[torch.Tensor], transfer: Callable[[torch.Tensor], Any]) -> None:
        for group in _fill_buckets(tensors):
            first = group[0]
            if first.nbytes > BUCKET_BYTES:
                flat = first.to(self._bucket.device).reshape(-1)  # This is usually the tensor itself.
                transfer(flat)
                if flat.data_ptr() != first.data_ptr():
                    first.copy_(flat.view_as(first))
                continue
            sizes = [tensor.numel() for tensor in group]
            flat = self._bucket.view(first.dtype)[: sum(sizes)]
            slots = [slot.view_as(tensor) for slot, tensor in zip(flat.split(sizes), group, strict=True)]
            for slot, tensor in zip(slots, group, strict=True):
                slot.copy_(tensor)
            transfer(flat)
            for slot, tensor in zip(slots, group, strict=True):
                tensor.copy_(slot)


def _fill_buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yields groups of one dtype that fit in the bucket. A larger tensor goes alone."""
    by_dtype = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            by_dtype[tensor.dtype].append(tensor)
    for alike in by_dtype.values():
        group: list[torch.Tensor] = []
        used = 0
        for tensor in alike:
            if group and used + tensor.nbytes > BUCKET_BYTES:
                yield group
                group, used = [], 0
            group.append(tensor)
            used += tensor.nbytes
        yield group


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)

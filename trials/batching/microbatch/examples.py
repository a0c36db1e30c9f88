"""Keeps a batch's examples beside it, and collates them again without disturbing the collator."""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import cached_property
from typing import Any

import numpy
import torch

from trials.batching.private_torch import without_dispatch_modes
from trials.batching.state_snapshot import Contents, Snapshot

Collate = Callable[[list[Any]], Any]
_CPU = torch.device("cpu")
# Only a field of tokens that is longer than this is truncated.
MIN_TRUNCATED_LENGTH = 4


class Collator:
    """Collates extra batches, and leaves the collator's state and the global generators as they were."""

    def __init__(self, collate: Collate) -> None:
        self._collate = collate
        self.is_random = False  # It is set once a call has sampled a number, or changed the collator.

    def __call__(self, examples: Sequence[Any]) -> Any:
        return self.each([examples])[0]

    def each(self, groups: Sequence[Sequence[Any]]) -> list[Any]:
        """Collates the groups in turn, so a random collator gives a repeated group another draw."""
        with self._undisturbed():
            return [self._collate(copied(list(examples))) for examples in groups]

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        # A loader collates on the host, so this counts against no memory limit.
        with without_dispatch_modes():
            generators, own = Snapshot(_CPU), Contents([self._collate], through_functions=True)
            try:
                yield
            finally:
                self.is_random = self.is_random or generators.has_sampled() or own.has_changed()
                generators.restore()
                own.restore()


class Examples:
    """Holds the items of a dataset that make one batch. A loader's worker sends them as one tensor."""

    def __init__(self, items: list[Any]) -> None:
        self.count = len(items)
        self.items = items

    def __getstate__(self) -> dict[str, Any]:
        state = {"count": self.count, "packed": vars(self).get("packed")}
        with suppress(pickle.PicklingError, TypeError, AttributeError):  # The batch can then only be sliced.
            if state["packed"] is None:
                _CompactPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(self.items)
                state["packed"] = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()
        return state

    @cached_property
    def items(self) -> list[Any]:
        packed = vars(self)["packed"]
        return [] if packed is None else pickle.loads(packed.numpy().data)


class _CompactPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Copies a view, which would otherwise be pickled with the whole dataset that it looks into."""
        if type(value) is torch.Tensor and value.layout is torch.strided:
            is_view = value.untyped_storage().nbytes() > value.nbytes
            return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL) if is_view else NotImplemented
        return NotImplemented


def copied(node: Any) -> Any:
    """Returns the same values in new containers, because collators pop labels and pad lists in place."""
    if type(node) is list:
        is_flat = not node or isinstance(node[0], int | float | str)
        return node.copy() if is_flat else [copied(item) for item in node]
    if type(node) is dict:
        return {key: copied(value) for key, value in node.items()}
    if type(node) is tuple:
        return tuple(map(copied, node))
    return copy(node) if isinstance(node, Mapping) else node


def size_of(value: Any, name: Any = "") -> int:
    """Returns a number that ranks examples by their length, in no particular unit."""
    if isinstance(value, Mapping):
        return sum(size_of(child, key) for key, child in value.items())
    if str(name).endswith("attention_mask"):
        is_flat = isinstance(value, list) and value and isinstance(value[0], int)
        return len(value) - value.count(0) if is_flat else int(numpy.count_nonzero(value))
    if hasattr(value, "shape"):
        return int(numpy.prod(value.shape))
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return sum(map(size_of, value))
    return len(value) if isinstance(value, str | list | tuple) else 0


def length_of(example: Any) -> int:
    """Returns the example's tokens, or its size if it is not tokenized."""
    fields = example.items() if isinstance(example, Mapping) else ()
    ids = (each for name, each in fields if str(name).endswith("_ids") and not _is_derived(name))
    return sum(map(size_of, ids)) or size_of(example) or 1


def truncated(example: Any, share: float, keeps_end: bool) -> Any:
    """Returns the example with only a share of each text, and of each field that runs along its tokens."""
    if not isinstance(example, Mapping):
        return example
    lengths = {name: len(each) for name, each in example.items() if _is_sequence(each)}
    tokens = {length for name, length in lengths.items() if str(name).endswith(("ids", "mask"))}

    def cut(name: Any, value: Any) -> Any:
        if name not in lengths or not (isinstance(value, str) or lengths[name] in tokens):
            return truncated(value, share, keeps_end)
        kept = max(int(len(value) * share), MIN_TRUNCATED_LENGTH)
        return value[-kept:] if keeps_end else value[:kept]

    return {name: cut(name, value) for name, value in example.items()}


def _is_derived(name: str) -> bool:
    return name.endswith(("type_ids", "position_ids"))


def _is_sequence(value: Any) -> bool:
    return (
        isinstance(value, list) or getattr(value, "ndim", 0) > 0 or (isinstance(value, str) and " " in value)
    )

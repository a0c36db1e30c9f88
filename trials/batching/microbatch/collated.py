"""Collates each micro-batch from its own examples, for a batch whose tensors do not hold a row for each."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy
import torch

from trials.batching.microbatch.batch import Batch, Method, Path, holds_batches
from trials.batching.microbatch.examples import length_of
from trials.batching.microbatch.partition import RowLengths
from trials.batching.private_torch import without_dispatch_modes
from trials.batching.state_snapshot import is_equal_tensor
from trials.batching.transfers import host_copy


class CollatedBatch(Batch):
    """Serves a collator that gives the same batch each time. A micro-batch has only its own padding."""

    method: Method = "collate"

    @cached_property
    def width(self) -> int:
        return max(self._lengths)

    @cached_property
    def _lengths(self) -> list[int]:
        return [length_of(example) for example in self.items]

    @cached_property
    def is_splittable(self) -> bool:
        return bool(self.items) and _is_equal(self.inputs, self._another_draw)

    @cached_property
    def _another_draw(self) -> Any:
        # A sample was itself collated from the generators' present state, which the first draw repeats.
        return self.collator.each([self.items] * (1 + self.collator.is_random))[-1]

    def lengths(self, trim: bool) -> list[RowLengths]:
        return [(length if trim else self.width,) for length in self._lengths]

    def positions(self, rows: Sequence[int]) -> list[int]:
        return list(rows)

    def take(self, rows: Sequence[int], trim: bool) -> Any:
        return self.collator([self.items[row] for row in rows])

    def subset(self, rows: Sequence[int], trim: bool) -> Batch:
        return self.of_items([self.items[row] for row in rows])


class _Parts:
    """Finds each example's part of a tensor, which joins the tensors in `alone` along an axis.

    In blocks, it holds each example's first row, then each one's second, as a batch of preference pairs does.
    """

    def __init__(self, whole: torch.Tensor, axis: int, alone: list[Any], in_blocks: bool) -> None:
        self._whole, self._axis, self._alone = host_copy(whole), axis, alone
        self._sizes = [0 if each is None else each.shape[axis] for each in alone]
        self._starts = [0, *accumulate(self._sizes)]
        self._in_blocks = in_blocks and len(set(self._sizes)) == 1

    def take(self, rows: Sequence[int]) -> torch.Tensor:
        if self._in_blocks:
            places = [block * len(self._sizes) + row for block in range(self._sizes[0]) for row in rows]
        else:
            places = [at for row in rows for at in range(self._starts[row], self._starts[row + 1])]
        index = torch.tensor(places, dtype=torch.long, device=self._whole.device)
        return self._whole.index_select(self._axis, index)

    def agreement(self) -> int:
        return sum(int((each == 0).sum()) for each in self._differences)

    def are_the_examples(self) -> bool:
        """Returns whether most parts are what their example gives alone. A rare draw may change a few."""
        return (
            sum(not each.any() for each in self._differences) * 2 > len(self._differences)
            or not self._differences
        )

    def are_offsets(self) -> bool:
        return all(each.unique().numel() == 1 for each in self._differences)

    @cached_property
    def _differences(self) -> list[torch.Tensor]:
        found = []
        with without_dispatch_modes():
            for row, alone in enumerate(self._alone):
                if alone is None or not alone.numel():
                    continue
                part = self.take([row]).cpu().double()
                # The padding may be on either side.
                ends = tuple(map(slice, alone.shape)), tuple(slice(-size, None) for size in alone.shape)
                fitting = [part[end] - alone.cpu().double() for end in ends if part[end].shape == alone.shape]
                found.append(min(fitting, key=torch.count_nonzero, default=torch.arange(2)))
        return found


class GatheredBatch(CollatedBatch):
    """Fills a collated micro-batch with its examples' parts of the whole batch's tensors.

    That keeps a random collator's draws, and unless it is trimmed, the whole batch's padding.
    """

    method: Method = "gather"

    @cached_property
    def is_splittable(self) -> bool:
        return bool(self.singles) and self._plan is not None

    def take(self, rows: Sequence[int], trim: bool) -> Any:
        return self._filled(super().take(rows, trim), (), rows, trim)

    def _filled(self, own: Any, path: Path, rows: Sequence[int], trim: bool) -> Any:
        if isinstance(own, Mapping):
            items = {key: self._filled(each, (*path, key), rows, trim) for key, each in own.items()}
            return type(own)(items)  # type: ignore[call-arg]
        if isinstance(own, list | tuple) and _holds_inputs(own):
            return type(own)(self._filled(each, (*path, at), rows, trim) for at, each in enumerate(own))
        parts = (self._plan or {}).get(path)
        if parts is None:
            return own
        taken = parts.take(rows)
        return taken[tuple(map(slice, own.shape))] if trim else taken

    @cached_property
    def _plan(self) -> dict[Path, _Parts] | None:
        """Returns the tensors to copy from, or None if one that a draw has changed cannot be taken apart."""
        plan = {}
        again, singles = dict(_leaves(self._another_draw)), [dict(_leaves(each)) for each in self.singles]
        for path, whole in _leaves(self.inputs):
            alone = [each.get(path) for each in singles]
            is_repeated, axis = _is_equal(whole, again.get(path)), _joined_axis(whole, alone)
            if axis is None or _shape(whole) != _shape(again.get(path)):
                if is_repeated:
                    continue
                return None
            parts = max((_Parts(whole, axis, alone, each) for each in (False, True)), key=_Parts.agreement)
            if not is_repeated or parts.are_the_examples():
                plan[path] = parts
            elif not parts.are_offsets():  # Indices into the batch must be the micro-batch's own.
                return None
        return plan


class StackedBatch(Batch):
    """Slices a batch only where collating each example alone shows that it makes one row of every tensor."""

    @cached_property
    def is_splittable(self) -> bool:
        if self.tensor_rows != self.rows:
            return False
        # A row of tokens holds whole examples. Images, say, may be as many as the rows by chance.
        return self.has_only_tokens or self.is_proven

    @cached_property
    def is_proven(self) -> bool:
        return self.tensor_rows == self.rows and self._is_stacked(self.inputs, self.singles)

    def _is_stacked(self, node: Any, singles: list[Any]) -> bool:
        if all(each is None for each in singles):  # The Trainer has added it, or it needs several examples.
            return True
        if isinstance(node, Mapping):
            return all(self._is_stacked(child, _children(singles, key)) for key, child in node.items())
        if isinstance(node, list | tuple):
            is_by_row = len(node) == self.rows and not holds_batches(node, self.rows)
            if any(each is None or len(each) != (1 if is_by_row else len(node)) for each in singles):
                return False
            return is_by_row or all(
                self._is_stacked(*each)
                for each in zip(node, map(list, zip(*singles, strict=True)), strict=True)
            )
        if _shape(node)[:1] != (self.rows,):
            return all(_shape(each) == _shape(node) for each in singles)
        if any(_shape(each)[:1] != (1,) for each in singles):
            return False
        if self.collator.is_random or not torch.is_tensor(node) or node.ndim > 1 or node.is_floating_point():
            return True
        # An index into the batch would point outside a slice, which on CUDA ends the process.
        return sorted(host_copy(node).tolist()) == sorted(each.item() for each in singles)


class RowBatch(Batch):
    """Slices a batch with several rows for each example, which a gradient cache encodes one by one."""

    method: Method = "slice rows"

    @property
    def is_splittable(self) -> bool:
        return self.tensor_rows > self.rows


_CLASSES = {each.method: each for each in (StackedBatch, CollatedBatch, GatheredBatch, RowBatch)}


def split_by(batch: Batch, method: Method) -> Batch:
    """Returns the same batch as one that is split by `method`."""
    if type(batch) is _CLASSES[method]:
        return batch
    if method not in batch.views:
        batch.views[method] = _CLASSES[method](batch.inputs, batch.encoder_decoder, batch.source)
    return batch.views[method]


def natural(batch: Batch) -> Batch:
    """Returns the batch as one that gives valid inputs for any of its examples, exact or not."""
    sliced = split_by(batch, "slice")
    assert isinstance(sliced, StackedBatch)
    return sliced if sliced.is_proven or not batch.items else split_by(batch, "collate")


def _holds_inputs(items: Sequence[Any]) -> bool:
    """Returns whether a list holds sets of inputs, such as the two views of a contrastive batch."""
    return bool(items) and all(isinstance(each, Mapping) for each in items)


def _leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, Mapping) or (isinstance(node, list | tuple) and _holds_inputs(node)):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(child, (*path, key))
    else:
        yield path, node


def _children(singles: list[Any], key: Any) -> list[Any]:
    return [each.get(key) if isinstance(each, Mapping) else None for each in singles]


def _shape(node: Any) -> tuple[int, ...]:
    return tuple(getattr(node, "shape", ()))


def _joined_axis(whole: Any, singles: list[Any]) -> int | None:
    """Returns the axis along which the examples' parts of a tensor were joined, if there is one."""
    shapes = [_shape(each) for each in singles if each is not None]
    if not torch.is_tensor(whole) or not shapes or any(len(shape) != whole.ndim for shape in shapes):
        return None
    return next((at for at, size in enumerate(whole.shape) if sum(each[at] for each in shapes) == size), None)


def _is_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping):
        has_keys = isinstance(other, Mapping) and one.keys() == other.keys()
        return has_keys and all(_is_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return isinstance(other, list | tuple) and len(one) == len(other) and all(map(_is_equal, one, other))
    if torch.is_tensor(one) and torch.is_tensor(other):
        with without_dispatch_modes():
            one = host_copy(one)
            return is_equal_tensor(one.to_dense(), other.to_dense().to(one.device))
    if isinstance(one, numpy.ndarray):
        return numpy.array_equal(one, other)
    return type(one) is type(other) and (
        _is_equal(vars(one), vars(other)) if getattr(one, "__dict__", None) else bool(one == other)
    )

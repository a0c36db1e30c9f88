"""A collated batch, from which rows can be taken without their padding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from trials.batching.microbatch.partition import RowLengths, pass_length

IGNORED_LABEL = -100
_MASK = "attention_mask"
_PER_TOKEN_INPUTS = (_MASK, "input_ids", "token_type_ids", "position_ids", "inputs_embeds")
_LABELS = ("labels", "shift_labels")

Path = tuple[Any, ...]


@dataclass(frozen=True)
class _Sequences:
    """The tensors of a batch that are padded together."""

    tensors: dict[Path, torch.Tensor]
    width: int
    trimmable: bool

    def ends(self) -> list[int]:
        """Where each row's right padding starts. Left padding stays: without it, positions would move."""
        marks = [
            tensor != (IGNORED_LABEL if path[-1] in _LABELS else 0)
            for path, tensor in self.tensors.items()
            if path[-1] in _LABELS or path[-1].endswith(_MASK)
        ]
        used = torch.stack(marks).any(dim=0)
        positions = torch.arange(1, self.width + 1, device=used.device)
        return (used * positions).amax(dim=1).clamp(min=1).tolist()


class Batch:
    def __init__(self, inputs: Any, encoder_decoder: bool = False) -> None:
        self.inputs = inputs
        self.rows = _count_rows(inputs)
        self._sequences = list(_find_sequences(inputs, (), self.rows, encoder_decoder))

    @cached_property
    def width(self) -> int:
        """The length as collated."""
        if self._sequences:
            return sum(sequences.width for sequences in self._sequences)
        return max((tensor.shape[1] for tensor in tensors_in(self.inputs) if tensor.ndim > 1), default=1)

    @cached_property
    def _ends(self) -> list[list[int]]:
        return [each.ends() if each.trimmable else [each.width] * self.rows for each in self._sequences]

    def lengths(self, trim: bool) -> list[RowLengths]:
        if not trim or not self._sequences:
            return [(self.width,)] * self.rows
        return list(zip(*self._ends, strict=True))

    def whole(self) -> Any:
        """The same tensors in new containers, because a loss may pop its labels."""
        return self._rebuild(self.inputs, (), None, {})

    def take(self, rows: Sequence[int], trim: bool) -> Any:
        widths: dict[Path, int] = {}
        if trim:
            for sequences, ends in zip(self._sequences, self._ends, strict=True):
                widths |= dict.fromkeys(sequences.tensors, max(ends[row] for row in rows))
        return self._rebuild(self.inputs, (), list(rows), widths)

    def _rebuild(self, node: Any, path: Path, rows: list[int] | None, widths: dict[Path, int]) -> Any:
        if isinstance(node, Mapping):
            items = {key: self._rebuild(value, (*path, key), rows, widths) for key, value in node.items()}
            return type(node)(items)  # type: ignore[call-arg]
        if isinstance(node, list | tuple):
            if rows is not None and len(node) == self.rows and not _holds_batches(node, self.rows):
                return type(node)(node[row] for row in rows)
            return type(node)(self._rebuild(item, (*path, at), rows, widths) for at, item in enumerate(node))
        if rows is None or tuple(getattr(node, "shape", ())[:1]) != (self.rows,):
            return node
        return node[rows, : widths[path]] if path in widths else node[rows]


class MicroBatches:
    """A batch's passes. It remembers the one last handed out, which is to blame if memory runs out."""

    def __init__(self, batch: Batch, passes: Sequence[Sequence[int]], trim: bool) -> None:
        self.batch = batch
        self.passes = passes
        self.trim = trim
        self._current = passes[0]

    def take(self, rows: Sequence[int]) -> Any:
        self._current = rows
        return self.batch.take(rows, self.trim)

    def shape(self, rows: Sequence[int]) -> tuple[int, int]:
        """Rows and length."""
        lengths = self.batch.lengths(self.trim)
        return len(rows), pass_length([lengths[row] for row in rows])

    def current_shape(self) -> tuple[int, int]:
        return self.shape(self._current)


def tensors_in(node: Any) -> Iterator[torch.Tensor]:
    if isinstance(node, torch.Tensor):
        yield node
    elif isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from tensors_in(child)


def map_tensors(node: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(node, Mapping):
        return type(node)({key: map_tensors(item, change) for key, item in node.items()})  # type: ignore[call-arg]
    if isinstance(node, list | tuple):
        return type(node)(map_tensors(item, change) for item in node)
    return change(node) if isinstance(node, torch.Tensor) else node


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)  # on the CPU too, where the copy is outside the limit


def _count_rows(inputs: Any) -> int:
    named = [inputs.get(name) for name in ("input_ids", "labels")] if isinstance(inputs, Mapping) else []
    return next((len(tensor) for tensor in tensors_in([named, inputs]) if tensor.ndim), 1)


def _holds_batches(items: Sequence[Any], rows: int) -> bool:
    """Whether a list holds several batches, such as two views of the data, and not one item a row."""
    tensors = list(tensors_in(items))
    return bool(tensors) and all(tensor.shape[:1] == (rows,) for tensor in tensors)


def _find_sequences(node: Any, path: Path, rows: int, encoder_decoder: bool) -> Iterator[_Sequences]:
    if not isinstance(node, Mapping | list | tuple):
        return
    for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        yield from _find_sequences(child, (*path, key), rows, encoder_decoder)
    if not isinstance(node, Mapping):
        return
    wide = {
        key: value
        for key, value in node.items()
        if isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) == rows
    }
    groups = _group_by_padding(wide, encoder_decoder)
    unknown = [value for key, value in wide.items() if not any(key in group for group in groups)]
    for group in groups:
        width = wide[group[0]].shape[1]
        # A tensor that we do not know may run along the same tokens, and would no longer line up.
        trimmable = not any(width in tensor.shape[1:] for tensor in unknown)
        yield _Sequences({(*path, key): wide[key] for key in group}, width, trimmable)


def _group_by_padding(wide: dict[Any, torch.Tensor], encoder_decoder: bool) -> list[list[str]]:
    """Names that share a mask's prefix and width. Token labels go with the inputs, or with the decoder's."""
    labels = [key for key in _LABELS if key in wide and wide[key].ndim == 2 and wide[key].dtype == torch.long]
    anchors = {
        key.removesuffix(_MASK): key
        for key in wide
        if isinstance(key, str) and key.endswith(_MASK) and wide[key].ndim == 2
    }
    labelled = "decoder_" if encoder_decoder else ""
    if encoder_decoder and labels:
        anchors.setdefault(labelled, labels[0])
    groups = []
    for prefix, anchor in anchors.items():
        names = [prefix + name for name in _PER_TOKEN_INPUTS] + (labels if prefix == labelled else [])
        groups.append([key for key in names if key in wide and wide[key].shape[1] == wide[anchor].shape[1]])
    return groups

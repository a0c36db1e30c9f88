"""Slices micro-batches out of a collated batch, and trims their padding."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from accelerate.utils import honor_type, recursively_apply

from trials.batching.microbatch.examples import Collator, Examples
from trials.batching.microbatch.partition import RowLengths, padded_length, shard_rows
from trials.batching.transfers import host_copy, take_rows

IGNORED_LABEL = -100
_MASK = "attention_mask"
_PER_TOKEN_INPUTS = (_MASK, "input_ids", "token_type_ids", "position_ids", "inputs_embeds")
_LABELS = ("labels", "shift_labels")

Path = tuple[Any, ...]
Method = Literal["slice", "collate", "gather", "slice rows"]


@dataclass(frozen=True)
class _Sequences:
    """Holds the tensors of a batch that are padded together."""

    tensors: dict[Path, torch.Tensor]
    width: int
    trimmable: bool

    def ends(self) -> list[int]:
        """Returns where each row's right padding starts. Removing left padding would shift positions."""
        marks = [
            host_copy(tensor) != (IGNORED_LABEL if path[-1] in _LABELS else 0)
            for path, tensor in self.tensors.items()
            if path[-1] in _LABELS or path[-1].endswith(_MASK)
        ]
        # A subclass may have replaced a tensor, whose values only the device then has.
        device = next((each.device for each in marks if not each.is_cpu), marks[0].device)
        used = torch.stack([each.to(device) for each in marks]).any(dim=0)
        positions = torch.arange(1, self.width + 1, device=used.device)
        return (used * positions).amax(dim=1).clamp(min=1).tolist()


class Source(NamedTuple):
    """Holds a batch's examples, and the collator that made it of them."""

    examples: Examples
    collator: Collator


class Batch:
    """Holds a collated batch, whose `rows` are its examples. Without a `source`, each row is one."""

    method: Method = "slice"

    def __init__(self, inputs: Any, encoder_decoder: bool = False, source: Source | None = None) -> None:
        self.inputs, self.encoder_decoder, self.source = inputs, encoder_decoder, source
        self.tensor_rows = count_rows(inputs)
        self.rows = self.tensor_rows if source is None else source.examples.count
        self.views: dict[Method, Batch] = {}

    @property
    def is_splittable(self) -> bool:
        """Returns whether this way of splitting applies to the batch."""
        return True

    @property
    def items(self) -> list[Any]:
        return [] if self.source is None else self.source.examples.items

    @property
    def collator(self) -> Collator:
        assert self.source is not None
        return self.source.collator

    @cached_property
    def singles(self) -> list[Any]:
        """Returns each example collated alone, or nothing if the collator needs several."""
        with suppress(Exception):
            return self.collator.each([[item] for item in self.items]) if self.items else []
        return []

    @cached_property
    def _sequences(self) -> list[_Sequences]:
        return list(_find_sequences(self.inputs, (), self.tensor_rows, self.encoder_decoder))

    @property
    def has_only_tokens(self) -> bool:
        """Returns whether the batch holds nothing but tokens and labels, with a row of each."""
        return isinstance(self.inputs, Mapping) and all(
            str(name).endswith(_PER_TOKEN_INPUTS + _LABELS)
            and torch.is_tensor(each)
            and each.shape[:1] == (self.rows,)
            for name, each in self.inputs.items()
        )

    @cached_property
    def width(self) -> int:
        """Returns the padded length, as collated."""
        if self._sequences:
            return sum(sequences.width for sequences in self._sequences)
        return max((tensor.shape[1] for tensor in tensors_in(self.inputs) if tensor.ndim > 1), default=1)

    @cached_property
    def _ends(self) -> list[list[int]]:
        by_row = [
            each.ends() if each.trimmable else [each.width] * self.tensor_rows for each in self._sequences
        ]
        if self.tensor_rows == self.rows:
            return by_row
        return [
            [max(ends[at] for at in self.positions([row])) for row in range(self.rows)] for ends in by_row
        ]

    def lengths(self, trim: bool) -> list[RowLengths]:
        if not trim or not self._sequences:
            return [(self.width,)] * self.rows
        return list(zip(*self._ends, strict=True))

    def shard(self, rank: int, ranks: int) -> list[int]:
        return shard_rows(self.lengths(trim=True), ranks)[rank]

    def positions(self, rows: Sequence[int]) -> list[int]:
        """Returns the rows of the tensors that a slice of these examples takes."""
        many, few = self.tensor_rows, self.rows
        if many <= few:
            return list(rows)
        return [at for row in rows for at in range(row * many // few, (row + 1) * many // few)]

    def whole(self) -> Any:
        """Returns the same tensors in new containers, because a loss may pop its labels."""
        return recursively_apply(lambda tensor: tensor, self.inputs)

    def take(self, rows: Sequence[int], trim: bool) -> Any:
        widths: dict[Path, int] = {}
        if trim:
            for sequences, ends in zip(self._sequences, self._ends, strict=True):
                widths |= dict.fromkeys(sequences.tensors, max(ends[row] for row in rows))
        return self._select(self.inputs, (), self.positions(rows), widths)

    def subset(self, rows: Sequence[int], trim: bool) -> "Batch":
        """Returns a batch of these examples alone."""
        source = Source(Examples([self.items[row] for row in rows]), self.collator) if self.items else None
        return type(self)(self.take(rows, trim), self.encoder_decoder, source)

    def of_items(self, items: list[Any]) -> "Batch":
        """Returns a batch of other examples, from the same collator."""
        return type(self)(self.collator(items), self.encoder_decoder, Source(Examples(items), self.collator))

    def _select(self, node: Any, path: Path, rows: list[int], widths: dict[Path, int]) -> Any:
        if isinstance(node, Mapping):
            items = {key: self._select(value, (*path, key), rows, widths) for key, value in node.items()}
            return type(node)(items)  # type: ignore[call-arg]
        if isinstance(node, list | tuple):
            if len(node) == self.tensor_rows and not holds_batches(node, self.tensor_rows):
                return type(node)(node[row] for row in rows)
            return honor_type(
                node, (self._select(each, (*path, at), rows, widths) for at, each in enumerate(node))
            )
        if tuple(getattr(node, "shape", ())[:1]) != (self.tensor_rows,):
            return node
        return take_rows(node, rows, widths.get(path)) if torch.is_tensor(node) else node[rows]


class MicroBatches:
    """Splits a batch into `groups` of row indices. With `trim`, each group loses its right padding."""

    def __init__(self, batch: Batch, groups: Sequence[Sequence[int]], trim: bool) -> None:
        self.batch = batch
        self.groups = groups
        self.trim = trim
        self._current = groups[0]

    def take(self, rows: Sequence[int]) -> Any:
        self._current = rows
        return self.batch.take(rows, self.trim)

    def shape(self, rows: Sequence[int] | None = None) -> tuple[int, int]:
        """Returns the size and length of a group: by default the last one taken, which caused any OOM."""
        rows, lengths = rows or self._current, self.batch.lengths(self.trim)
        return len(rows), padded_length([lengths[row] for row in rows])


def tensors_in(node: Any) -> Iterator[torch.Tensor]:
    if isinstance(node, torch.Tensor):
        yield node
    elif isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from tensors_in(child)


def count_rows(inputs: Any) -> int:
    named = [inputs.get(name) for name in ("input_ids", "labels")] if isinstance(inputs, Mapping) else []
    return next((len(tensor) for tensor in tensors_in([named, inputs]) if tensor.ndim), 1)


def holds_batches(items: Sequence[Any], rows: int) -> bool:
    """Returns whether a list holds several batches, such as two views of the data, rather than rows."""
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
        # An unknown tensor may run along the same tokens, and would no longer line up after trimming.
        trimmable = not any(width in tensor.shape[1:] for tensor in unknown)
        yield _Sequences({(*path, key): wide[key] for key in group}, width, trimmable)


def _group_by_padding(wide: dict[Any, torch.Tensor], encoder_decoder: bool) -> list[list[str]]:
    """Groups names by their mask's prefix and width. Token labels go with the decoder, if there is one."""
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

"""Puts the outputs of micro-batches together, as the whole batch would have given them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import torch
from accelerate.utils import honor_type
from transformers.trainer_pt_utils import torch_pad_and_concatenate

from trials.batching.microbatch.batch import Path

Prediction = tuple[Any, Any, Any]  # It holds the loss, the predictions and the labels.

# A join is one of these, or the number of blocks that each hold a row for every example.
ALONG_TOKENS, ALONG_ROWS = 0, 1
SUMMED, AVERAGED = -1, -2  # These join an output that is one number for the batch.


class Part(NamedTuple):
    rows: Sequence[int]
    output: Prediction


def joined(pieces: Sequence[torch.Tensor], join: int) -> torch.Tensor:
    if join == ALONG_TOKENS:
        return torch.cat(list(pieces), dim=1)
    if join != ALONG_ROWS:
        pieces = list(chain.from_iterable(zip(*(each.tensor_split(join) for each in pieces), strict=True)))
    return reduce(torch_pad_and_concatenate, pieces)


def join_outputs(parts: list[Part], joins: Mapping[Path, int]) -> tuple[Any, Any]:
    """Returns the predictions and the labels. Parts of scattered rows must have a row for each example."""
    parts = sorted(parts, key=lambda part: part.rows[0])
    order = torch.tensor([row for part in parts for row in part.rows]).argsort()

    def join(nodes: Sequence[Any], path: Path) -> Any:
        first = nodes[0]
        if joins.get(path) in (SUMMED, AVERAGED):
            shares = (1 if joins[path] == SUMMED else len(part.rows) / len(order) for part in parts)
            return torch.as_tensor(sum(map(operator.mul, nodes, shares))).to(first.dtype)
        if torch.is_tensor(first):
            whole = joined(nodes, joins.get(path, ALONG_ROWS))
            return whole[order] if len(whole) == len(order) else whole
        if path in joins:
            return type(first)(chain.from_iterable(nodes))
        children = {key: join([node[key] for node in nodes], (*path, key)) for key in keys_of(first)}
        if isinstance(first, Mapping):
            return type(first)(children)  # type: ignore[call-arg]
        return honor_type(first, iter(children.values())) if children else first

    return join([tuple(part.output[1:]) for part in parts], ())


def keys_of(node: Any) -> Iterable[Any]:
    return (
        node.keys()
        if isinstance(node, Mapping)
        else range(len(node) if isinstance(node, list | tuple) else 0)
    )

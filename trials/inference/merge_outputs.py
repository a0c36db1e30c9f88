"""Joins the outputs of `model.generate` for groups of prompts into the output for all of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from transformers import Cache

from trials.inference.request import Request

NO_BEAM = -1


def join_groups(request: Request, outputs: Sequence[Any], counts: Sequence[int]) -> Any:
    """Joins the outputs of groups that have `counts` prompts each."""
    if isinstance(outputs[0], torch.Tensor):
        return _padded(outputs, request.filler)
    joined = {}
    for name, first in outputs[0].items():
        values = [output[name] for output in outputs]
        if name == "sequences":
            joined[name] = _padded(values, request.filler)
        elif name == "beam_indices":
            starts = (sum(counts[:group]) * request.beams for group in range(len(counts)))
            moved = [each.where(each == NO_BEAM, each + at) for each, at in zip(values, starts, strict=True)]
            joined[name] = _padded(moved, NO_BEAM)
        elif not isinstance(first, Cache):  # The whole cache is what did not fit.
            joined[name] = concatenate(values, counts)
    return type(outputs[0])(**joined)


def _padded(parts: Sequence[torch.Tensor], filler: int) -> torch.Tensor:
    width = max(part.shape[1] for part in parts)
    return torch.cat([functional.pad(part, (0, width - part.shape[1]), value=filler) for part in parts])


def concatenate(values: Sequence[Any], counts: Sequence[int] = ()) -> Any:
    """Concatenates tensors, or tuples of them by step and layer. Steps after a group has ended are zeros."""
    counts = counts or [1] * len(values)
    known = [(value, count) for value, count in zip(values, counts, strict=True) if value is not None]
    if not known:
        return None
    sample, prompts = known[0]
    if isinstance(sample, torch.Tensor):
        rows, shape = len(sample) // prompts, sample.shape[1:]
        pairs = zip(values, counts, strict=True)
        return torch.cat([sample.new_zeros(rows * n, *shape) if each is None else each for each, n in pairs])
    return tuple(
        concatenate([value[step] if step < len(value or ()) else None for value in values], counts)
        for step in range(max(len(value) for value, _ in known))
    )

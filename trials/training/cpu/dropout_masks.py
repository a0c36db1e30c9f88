"""Draws large dropout masks in bulk. Off Intel's processors, torch draws them one number at a time."""

from typing import Any

import numpy
import torch

# Seeding a generator takes as long as torch needs for a few thousand draws.
MIN_ELEMENTS = 2**14
# The draws are made in blocks, which stay in the cache and take no memory to speak of.
BLOCK = 2**16


def bernoulli_(stock: Any, keys: Any, mask: torch.Tensor, p: float = 0.5, **options: Any) -> torch.Tensor:
    """Seeds from torch's generator, as torch does for MKL, so that seeds and checkpoints fix the masks."""
    is_plain = mask.dtype == torch.float32 and mask.is_contiguous() and 0 < p < 1
    if options or not is_plain or mask.numel() < MIN_ELEMENTS:
        return stock.call_boxed(keys, mask, p, **options)
    bits = numpy.random.SFC64(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
    values, threshold = mask.detach().numpy().reshape(-1), numpy.uint32(p * 2**32)
    for start in range(0, len(values), BLOCK):
        block = values[start : start + BLOCK]
        draws = bits.random_raw((len(block) + 1) // 2).view(numpy.uint32)
        block[:] = draws[: len(block)] < threshold
    return mask

"""Computes the dual encoder's loss and ranks, from unit-length embeddings.

`keys` has a row for each pair, with a number for each of its two texts. Pairs that share a text are not each
other's negatives: no model could tell them apart.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

SIMILARITIES_AT_ONCE = 2**21
# A rival this close ranks ahead. Else rounding, which varies with the micro-batch size, would settle ties.
TIE = 1e-5


@dataclass(frozen=True)
class MarginSoftmax:
    """Computes the two-way additive-margin softmax loss."""

    margin: float
    scale: float

    def __call__(self, texts: torch.Tensor, pairs: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(len(texts), device=texts.device)
        with torch.autocast(texts.device.type, enabled=False):  # Once scaled, 16 bits are too coarse.
            similarities = _similarities(texts, pairs, keys, rows)
            return (self.losses(similarities, rows) + self.losses(similarities.T, rows)).mean() / 2

    def losses(self, similarities: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
        """Returns one direction's loss for each query, whose right candidates are `matches`."""
        is_match = matches[:, None] == torch.arange(similarities.shape[1], device=matches.device)
        logits = (similarities - self.margin * is_match) * self.scale
        return functional.cross_entropy(logits, matches, reduction="none")


def search(softmax: MarginSoftmax, texts: Any, pairs: Any, keys: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each match's rank from 1 and its loss among all candidates, with a row for each direction."""
    texts, pairs, keys = map(torch.as_tensor, (texts, pairs, keys))
    count = len(texts)
    ranks, losses = torch.empty(2, count, dtype=torch.long), torch.empty(2, count, dtype=torch.double)
    for direction, (queries, candidates) in enumerate([(texts, pairs), (pairs, texts)]):
        for rows in torch.arange(count).split(max(1, SIMILARITIES_AT_ONCE // count)):
            similarities = _similarities(queries, candidates, keys, rows)
            behind = similarities < similarities.gather(1, rows[:, None]) - TIE
            ranks[direction, rows] = count - behind.sum(dim=1)
            losses[direction, rows] = softmax.losses(similarities, rows).double()
    return ranks, losses


def _similarities(
    queries: torch.Tensor, candidates: torch.Tensor, keys: torch.Tensor, rows: torch.Tensor
) -> torch.Tensor:
    shares_a_text = (keys[rows, :1] == keys[:, 0]) | (keys[rows, 1:] == keys[:, 1])
    shares_a_text.scatter_(1, rows[:, None], False)
    return (queries[rows] @ candidates.T).masked_fill(shares_a_text, -math.inf)

"""Scores by each example's summed loss and its number of scored items."""

import math
from typing import Any

import numpy

from trials.tasks.metrics.base import Metric

IGNORED_LABEL = -100
# A model gives no probability to a label that is newer than it is. An infinite loss would hide all the rest.
UNKNOWN_LABEL, UNKNOWN_LABEL_LOSS = -1, -math.log(1e-6)


def cross_entropies(logits: Any, labels: Any) -> list[tuple[float, int]]:
    """Returns each example's sum and count. An example has one label, or one for each token."""
    counts = (labels != IGNORED_LABEL).reshape(len(labels), -1).sum(dim=1)
    return list(zip(summed_cross_entropies(logits, labels).tolist(), counts.tolist(), strict=True))


def summed_cross_entropies(logits: Any, labels: Any) -> Any:
    """Returns each example's sum, on the device. Row by row, the logits need no copy in float32."""
    import torch
    from torch.nn.functional import cross_entropy

    sums = []
    for row_logits, row in zip(logits, labels, strict=True):
        is_unknown = row == UNKNOWN_LABEL
        total = cross_entropy(row_logits.float(), row.masked_fill(is_unknown, IGNORED_LABEL), reduction="sum")
        sums.append(total + is_unknown.sum() * UNKNOWN_LABEL_LOSS)
    return torch.stack(sums)


def _mean_loss(losses: numpy.ndarray) -> float:
    return losses[:, 0].sum() / max(losses[:, 1].sum(), 1)


LOSS = Metric("minimize", None, _mean_loss)
PERPLEXITY = Metric("minimize", None, numpy.errstate(over="ignore")(lambda rows: numpy.exp(_mean_loss(rows))))

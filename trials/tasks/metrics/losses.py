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
    from torch.nn.functional import cross_entropy

    found = []
    for row_logits, row in zip(logits, labels, strict=True):  # So the logits need no copy in float32.
        is_unknown = row == UNKNOWN_LABEL
        total = cross_entropy(row_logits.float(), row.masked_fill(is_unknown, IGNORED_LABEL), reduction="sum")
        total += is_unknown.sum() * UNKNOWN_LABEL_LOSS
        found.append((float(total), int((row != IGNORED_LABEL).sum())))
    return found


def token_statistics(losses: Any, is_correct: Any) -> numpy.ndarray:
    """Returns each example's summed loss, its tokens, the correct ones, and its tokens again.

    `retrain` changes the first count, so that the losses of two tokenizers compare. The arguments are those
    of `TokenScores.by_example`, on the host.
    """
    losses, is_correct = numpy.asarray(losses, float), numpy.asarray(is_correct)
    tokens = (is_correct != IGNORED_LABEL).sum(axis=1)
    return numpy.column_stack([losses, tokens, (is_correct == 1).sum(axis=1), tokens])


def _mean_loss(losses: numpy.ndarray) -> float:
    return losses[:, 0].sum() / max(losses[:, 1].sum(), 1)


LOSS = Metric("minimize", None, _mean_loss)
PERPLEXITY = Metric("minimize", None, numpy.errstate(over="ignore")(lambda rows: numpy.exp(_mean_loss(rows))))
TOKEN_ACCURACY = Metric("maximize", None, lambda rows: rows[:, 2].sum() / max(rows[:, 3].sum(), 1))

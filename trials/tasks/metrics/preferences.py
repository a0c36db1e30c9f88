"""Scores pairs of replies by how far a model has moved from its reference towards the chosen one."""

from typing import Any

import numpy

from trials.tasks.metrics.base import Metric
from trials.tasks.metrics.losses import LOSS

# A margin this small counts as half a win. Else rounding, which varies with the split, would settle ties.
TIE = 1e-3
_WON, _MARGIN, _LIKELIER, _CHOSEN_LOSS, _CHOSEN_TOKENS = range(2, 7)


@numpy.errstate(invalid="ignore")
def pair_statistics(scores: Any, reference: Any, beta: float) -> numpy.ndarray:
    """Returns a row for each pair. Both arguments begin with the two replies' log-probabilities.

    `scores` goes on with their numbers of tokens.
    """
    chosen, rejected, chosen_tokens, rejected_tokens = numpy.asarray(scores, float).T
    reference = numpy.asarray(reference, float)
    margins = (chosen - reference[:, 0]) - (rejected - reference[:, 1])
    by_token = chosen / chosen_tokens.clip(1) - rejected / rejected_tokens.clip(1)
    losses = numpy.logaddexp(0, -beta * margins)
    return numpy.column_stack(
        [losses, numpy.ones_like(losses), _wins(margins), margins, _wins(by_token), -chosen, chosen_tokens]
    )


def _wins(margins: numpy.ndarray) -> numpy.ndarray:
    """Keeps NaN, so that a diverged model has no accuracy."""
    return numpy.where(abs(margins) < TIE, 0.5, numpy.heaviside(margins, 0.5))


PAIR_METRICS = {
    "accuracy": Metric("maximize", None, lambda rows: rows[:, _WON].mean()),
    "margin": Metric("maximize", None, lambda rows: rows[:, _MARGIN].mean()),
    "likelihood_accuracy": Metric("maximize", None, lambda rows: rows[:, _LIKELIER].mean()),
    "chosen_loss": Metric(
        "minimize", None, lambda rows: rows[:, _CHOSEN_LOSS].sum() / max(rows[:, _CHOSEN_TOKENS].sum(), 1)
    ),
    "loss": LOSS,
}

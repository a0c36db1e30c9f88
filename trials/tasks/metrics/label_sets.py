"""Scores rows that each have a set of labels."""

from collections.abc import Iterable

import numpy

from trials.tasks.metrics.base import Metric

_OUTCOMES = 2  # A label that is true or predicted is an error (0) or a hit (1).
_PADDING = -1


def _outcomes(answers: Iterable[Iterable[int]], predictions: Iterable[Iterable[int]]) -> numpy.ndarray:
    """Codes each row's true or predicted labels. A column for every label would slow the bootstrap."""
    rows = [
        [_OUTCOMES * label + (label in true and label in predicted) for label in true | predicted]
        for true, predicted in zip(map(set, answers), map(set, predictions), strict=True)
    ]
    table = numpy.full((len(rows), max(map(len, rows), default=0)), _PADDING, numpy.int32)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table


def _fractions(outcomes: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Returns the numerator and the denominator of F1, for each label that is true or predicted at all."""
    labels, is_hit = numpy.divmod(outcomes[outcomes != _PADDING], _OUTCOMES)
    hits, mentions = numpy.bincount(labels, is_hit), numpy.bincount(labels)
    return 2 * hits[mentions > 0], (hits + mentions)[mentions > 0]


def _micro_f1(outcomes: numpy.ndarray) -> float:
    numerators, denominators = _fractions(outcomes)
    return numerators.sum() / max(denominators.sum(), 1)


def _macro_f1(outcomes: numpy.ndarray) -> float:
    numerators, denominators = _fractions(outcomes)
    return (numerators / denominators).sum() / max(len(numerators), 1)


MICRO_F1 = Metric("maximize", _outcomes, _micro_f1)
MACRO_F1 = Metric("maximize", _outcomes, _macro_f1)

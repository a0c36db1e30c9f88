"""Scores tagged words by whole entities, as conlleval does."""

import re
from collections.abc import Sequence

from trials.tasks.metrics.base import Metric

OUTSIDE = "O"
_TAG = re.compile(r"([BIESLU])(?:[-_](.*))?", re.DOTALL)
_STARTS, _ENDS = "BSU", "ESLU"
_TRUE, _PREDICTED, _CORRECT, _WORDS, _CORRECT_WORDS = range(5)

Tags = Sequence[str]
Entity = tuple[str, int, int]  # These are its kind, its first word and its last.


def entities(tags: Tags) -> set[Entity]:
    """Reads IOB1, BIO, BIOES and BILOU. A tag with no such prefix, such as NOUN, is an entity of one word."""
    found: list[Entity] = []
    open_kind = None
    for position, tag in enumerate(tags):
        if tag == OUTSIDE:
            open_kind = None
            continue
        match = _TAG.fullmatch(tag)
        prefix, kind = match.groups("") if match else ("S", tag)
        start = found.pop()[1] if kind == open_kind and prefix not in _STARTS else position
        found.append((kind, start, position))
        open_kind = None if prefix in _ENDS else kind
    return set(found)


def _counts(true_tags: Tags, predicted_tags: Tags) -> tuple[int, ...]:
    wanted, found = entities(true_tags), entities(predicted_tags)
    correct_words = sum(one == other for one, other in zip(true_tags, predicted_tags, strict=True))
    return len(wanted), len(found), len(wanted & found), len(true_tags), correct_words


def _ratio(above: list[int], below: list[int]) -> Metric:
    """Returns the micro-average that divides the sum of some counts by the sum of others."""
    return Metric(
        "maximize",
        lambda answers, predictions: list(map(_counts, answers, predictions)),
        lambda counts: counts[:, above].sum() / max(counts[:, below].sum(), 1),
    )


ENTITY_METRICS = {
    "f1": _ratio([_CORRECT, _CORRECT], [_TRUE, _PREDICTED]),
    "precision": _ratio([_CORRECT], [_PREDICTED]),
    "recall": _ratio([_CORRECT], [_TRUE]),
    "accuracy": _ratio([_CORRECT_WORDS], [_WORDS]),
}

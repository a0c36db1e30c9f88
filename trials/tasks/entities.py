"""Scores tagged words by whole entities, as conlleval does."""

import re
from collections.abc import Iterable, Sequence

OUTSIDE = "O"
_TAG = re.compile(r"([BIESLU])(?:[-_](.*))?", re.DOTALL)
_STARTS, _ENDS = "BSU", "ESLU"

Entity = tuple[str, int, int]  # its kind, its first word and its last


def entities(tags: Sequence[str]) -> set[Entity]:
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


def entity_scores(sentences: Iterable[tuple[Sequence[str], Sequence[str]]]) -> dict[str, float]:
    """Micro-averages over each sentence's true and predicted tags. Accuracy is by word."""
    counts = [entity_counts(*sentence) for sentence in sentences]
    return scores_of_counts(*map(sum, zip(*counts, strict=True)))


def entity_counts(true_tags: Sequence[str], predicted_tags: Sequence[str]) -> tuple[int, ...]:
    wanted, found = entities(true_tags), entities(predicted_tags)
    correct_words = sum(one == other for one, other in zip(true_tags, predicted_tags, strict=True))
    return len(wanted), len(found), len(wanted & found), len(true_tags), correct_words


def scores_of_counts(
    true: int = 0, predicted: int = 0, correct: int = 0, words: int = 0, correct_words: int = 0
) -> dict[str, float]:
    return {
        "f1": 2 * correct / max(true + predicted, 1),
        "precision": correct / max(predicted, 1),
        "recall": correct / max(true, 1),
        "accuracy": correct_words / max(words, 1),
    }

"""Judges from two evaluations whether a model is still itself, and whether it got the same test data."""

import math
from collections import Counter, defaultdict

from trials.scoring.evaluation import Evaluation, Examples

OUTPUT_TOLERANCE = 0.05  # It allows for another device and 16 bits.
MIN_EXAMPLES = 3  # from which a pattern in the labels is believed
# Corrections move some examples of a class. Another order of the classes moves them all.
MOVED_SHARE = 0.9
MAX_TRAINED_SHARE = 0.02  # Duplicates explain this much.


def misfit(then: Evaluation, now: Evaluation, may_compute_otherwise: bool) -> str | None:
    """Says why the model that the script has made of a saved one is not that which was registered."""
    if not math.isclose(then.weights, now.weights, rel_tol=1e-9, abs_tol=1e-9):
        return "it has other weights once it is loaded, as its layers or its base model have changed"
    if then.label_names and now.label_names and then.label_names != now.label_names:
        return "the names or the order of its labels have changed"
    if then.vocabulary and now.vocabulary and then.vocabulary != now.vocabulary:
        return "the script's tokenizer has another vocabulary than it was trained with"
    if _has_other_labels(then, now):
        return "examples that it knows have other labels now, as after a change of their order"
    if may_compute_otherwise and have_same_outputs(then, now) is False:
        return "it gives other outputs for the same batch than when it was registered"
    return None


def have_same_outputs(one: Evaluation, other: Evaluation) -> bool | None:
    """Returns None if the two have no batch in common."""
    pairs = [(one.outputs[key], other.outputs[key]) for key in one.outputs.keys() & other.outputs.keys()]
    if not pairs:
        return None
    return all(math.dist(left, right) <= OUTPUT_TOLERANCE * math.hypot(*left) for left, right in pairs)


def are_same_examples(one: Examples | None, other: Examples | None) -> bool:
    """Two models may encode an example differently. Then the sequence of the labels must vouch for it."""
    if one is None or other is None or one.count != other.count:
        return False
    return one.inputs == other.inputs or (one.labels == other.labels and len(set(one.labels)) > 1)


def may_misread(then: Evaluation, now: Evaluation) -> bool:
    """Says whether its inputs are ids that nothing shows to mean what they did, as with a new vocabulary."""
    known = then.test or then.train
    if known is None or not known.has_ids or (then.vocabulary and now.vocabulary):
        return False
    return max(_recurring_share(then.test, now.test), _recurring_share(then.train, now.train)) < 0.5


def has_trained_on_test_data(then: Evaluation, now: Evaluation) -> bool:
    moved = (_inputs(now.test) & _inputs(then.train)) - _inputs(then.test) - _inputs(now.train)
    return len(moved) > MAX_TRAINED_SHARE * len(_inputs(now.test))


def _has_other_labels(then: Evaluation, now: Evaluation) -> bool:
    """Wrong training labels harm only the challenger, so they count only if no test example recurs."""
    pairs = _label_pairs(then.test, now.test) or _label_pairs(then.train, now.train)
    moved, sizes = Counter(each for each in pairs if each[0] != each[1]), Counter(old for old, _ in pairs)
    has_moved_class = any(
        count >= max(MIN_EXAMPLES, MOVED_SHARE * sizes[old]) for (old, _), count in moved.items()
    )
    return has_moved_class or moved.total() >= max(MIN_EXAMPLES, len(pairs) / 2)


def _label_pairs(then: Examples | None, now: Examples | None) -> list[tuple[str, str]]:
    """Returns the old and the new label of each input that recurs. Its duplicates prove no more."""
    if then is None or now is None:
        return []
    old = defaultdict(list)
    for inputs, label in zip(then.inputs, then.labels, strict=True):
        old[inputs].append(label)
    new = {each for each in zip(now.inputs, now.labels, strict=True) if each[0] in old}
    return [(label if label in old[inputs] else old[inputs][0], label) for inputs, label in new]


def _recurring_share(then: Examples | None, now: Examples | None) -> float:
    old, new = _inputs(then), _inputs(now)
    return len(old & new) / max(1, min(len(old), len(new)))


def _inputs(examples: Examples | None) -> set[str]:
    return set(examples.inputs) if examples else set()

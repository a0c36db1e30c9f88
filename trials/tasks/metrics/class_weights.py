"""Turns `training.class_weights` into a weight for each of a classifier's outputs."""

import re
from collections.abc import Mapping

import numpy

from trials.errors import SettingError, suggestion

KEY = "training.class_weights"


def named_weights(weights: Mapping[str, float], labels: list[str]) -> numpy.ndarray:
    """Returns a weight for each label, which is 1 unless the mapping names it."""
    for name in weights:
        if name not in labels:
            key = f"{KEY}.{name}" if re.fullmatch(r"[\w-]+", name) else KEY  # A dot would read as nesting.
            raise SettingError(key, f"there is no label {name!r}. {suggestion(name, labels)}")
    found = numpy.array([weights.get(label, 1.0) for label in labels])
    if not found.any():
        raise SettingError(KEY, "every label has the weight 0, so none would be learned. Raise one")
    return found


def balanced_class_weights(answers: numpy.ndarray, classes: int) -> numpy.ndarray:
    """Follows scikit-learn, over the classes that have rows. Any other has the weight 1."""
    counts = numpy.bincount(answers, minlength=classes)
    return numpy.where(counts, len(answers) / numpy.count_nonzero(counts) / counts.clip(1), 1.0)


def balanced_positive_weights(answers: numpy.ndarray) -> numpy.ndarray:
    """Returns each column's negatives for one positive, or 1 where it lacks either."""
    positives = numpy.count_nonzero(answers, axis=0)
    negatives = len(answers) - positives
    return numpy.where((positives > 0) & (negatives > 0), negatives / positives.clip(1), 1.0)

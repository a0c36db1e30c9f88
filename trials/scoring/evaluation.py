"""Defines what the scoring of a custom Trainer's model finds. A registered version stores the fields."""

import re
from dataclasses import dataclass, field
from typing import Any

# In the job's settings, `model.name` is the saved model's folder, and this key has the config's `model`.
OWN_SECTION = "own"
_VALIDATION = re.compile(r"(?<![a-z])(dev|val|valid|validation)(?![a-z])")


@dataclass(frozen=True)
class Examples:
    """Holds hashes of a data set's first examples, as the collator gives each to the model."""

    count: int | None  # of all examples, unless they are a stream
    inputs: list[str]
    labels: list[str]
    has_ids: bool  # The inputs hold whole numbers, which may come from a vocabulary.


@dataclass(frozen=True)
class Evaluation:
    """Holds the test metrics, and the evidence of whether two of them can be compared."""

    metrics: dict[str, float]
    weights: float  # a checksum of the loaded model, with its frozen base
    test: Examples | None = None  # None if the Trainer did not get them, as with a library's evaluator
    train: Examples | None = None
    outputs: dict[str, list[float]] = field(default_factory=dict)  # samples, by a hash of the model's inputs
    label_names: list[str] | None = None  # by id
    vocabulary: str | None = None  # a hash
    fingerprint: str | None = None  # of all the data and the initial weights, if no saved model was given
    validation_names: list[str] = field(default_factory=list)  # of the Trainer's named sets and evaluators
    caveats: list[str] = field(default_factory=list)

    def name_of(self, metric: str) -> str:
        """Returns a sweep's metric as the test names it: `dev_f1` may be `test_f1` or `f1` there."""
        names = [metric]
        for each in self.validation_names:
            if (rest := metric.removeprefix(f"{each}_")) != metric:
                names += [f"{_VALIDATION.sub('test', each)}_{rest}", rest]
        return next((name for name in names if name in self.metrics), metric)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Evaluation":
        sets: dict[str, Any] = {name: data[name] and Examples(**data[name]) for name in ("test", "train")}
        return cls(**data | sets)

"""Plain data that comes back from a trial."""

from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["completed", "stopped_early", "collapsed", "diverged", "failed", "interrupted"]
# A failure that is not the trial's own: a lost process, a kill for memory, or storage that cannot be used.
Fault = Literal["crash", "memory", "storage"]


@dataclass(frozen=True)
class Started:
    """The Trainer is built. Sent again if the trial starts over with a smaller batch."""

    batch_size: int
    seed: int | None
    facts: dict[str, str]  # the device, the libraries' versions and the like


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Progress:
    examples_seen: int
    optimizer_steps: int
    fraction_done: float
    settled_batch_size: int | None
    oom_count: int
    exactness: str
    metrics: dict[str, float] = field(default_factory=dict)  # empty when it only shows that time passes


@dataclass(frozen=True)
class Evaluated:
    """The objective, at the last Progress. If it is the best so far, its weights are saved already."""

    score: float
    compare_at: int | None  # in examples seen, at points that every batch size reaches alike
    is_last: bool
    best: float | None  # the score of the saved weights
    epoch_size: int | None = None


@dataclass(frozen=True)
class Saving:
    """A checkpoint comes next. A trial that goes on from it will not send the earlier records again."""

    step: int


@dataclass(frozen=True)
class Measured:
    """All that the attempt has learned of memory so far."""

    device: str
    findings: dict[str, Any]


@dataclass(frozen=True)
class Timed:
    examples_per_second: float
    seconds: float  # that all of the trial's steps would take


@dataclass(frozen=True)
class Ended:
    outcome: Outcome
    reason: str | None = None
    fault: Fault | None = None


@dataclass(frozen=True)
class Tested:
    """The winner's metrics on the test split. Empty if there is none."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class Scored:
    """An array with a row for each test example, as `trials.scoring.aggregate` reads it."""

    evidence: Any


Record = Started | Notice | Progress | Evaluated | Saving | Measured | Timed | Ended | Tested | Scored


def is_awaited(record: Record) -> bool:
    """Whether the trial then waits until the head node has written it down and decided what follows."""
    may_save_weights = isinstance(record, Progress) and any(key.startswith("eval_") for key in record.metrics)
    return may_save_weights or isinstance(record, Evaluated | Saving)

"""Defines the records that a trial sends to the head node. The ledger stores their names and fields."""

from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["completed", "stopped_early", "collapsed", "diverged", "failed", "interrupted"]
# A fault is a failure from outside the trial: a lost or hung process, a kill for memory, unusable storage,
# or a setup that the sweep did not begin with, such as a changed input or a GPU that cannot be used. With
# `resources.gpus: auto`, it may also be the trial's share of a GPU.
Fault = Literal["crash", "memory", "storage", "setup", "share"]
# No restart mends these, so they interrupt the sweep.
SWEEP_FAULTS = ("storage", "setup")


@dataclass(frozen=True)
class Started:
    """Says that the Trainer is built. It is sent again if the trial starts over with a smaller batch."""

    batch_size: int
    seed: int | None
    facts: dict[str, str]  # the device, the libraries' versions and the like
    # These are the versions of the Hub models and unlisted files that it has read.
    reads: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)  # the main ones, be they set or defaults


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Caveat:
    """Says what a reader must know before trusting this trial's model, such as what could not be checked."""

    text: str


@dataclass(frozen=True)
class Rejected:
    """Says that the saved model is not the one that was scored, which makes its trial a failed one."""

    reason: str
    depends_on_code: bool = False  # a script's own code has rebuilt and scored it


@dataclass(frozen=True)
class Unread:
    """Lists the settings that a script had not read when its training ended."""

    advice: dict[str, str]  # by dotted key
    named: list[str]  # those of the keys that its code names, and so may read under a condition


@dataclass(frozen=True)
class Progress:
    examples_seen: int
    optimizer_steps: int
    fraction_done: float
    settled_batch_size: int | None
    oom_count: int
    exactness: str
    metrics: dict[str, float] = field(default_factory=dict)  # empty in a heartbeat
    was_split: bool = False  # in training or in evaluation, in any attempt so far
    was_rescued: bool = False  # by activation checkpointing, in any attempt so far


@dataclass(frozen=True)
class Working:
    """Says that a job has made progress between its other records, as in a download or an evaluation."""


@dataclass(frozen=True)
class Evaluated:
    """Gives the score at the last `Progress`. The best weights so far are saved, unless they are held."""

    score: float
    compare_at: int | None  # in examples seen, at points that every batch size reaches alike
    is_last: bool
    best: float | None  # the score of those weights
    epoch_size: int | None = None
    reads: dict[str, str] = field(default_factory=dict)  # as in `Started`, but those since then
    is_held: bool = False  # They are an adapter in the worker's memory, and are lost if no `Stored` follows.


@dataclass(frozen=True)
class Stored:
    """Says that the adapter which was held is now saved."""


@dataclass(frozen=True)
class Saving:
    """Announces a checkpoint. A trial that resumes from it does not send the earlier records again."""

    step: int


@dataclass(frozen=True)
class Measured:
    """Holds all the memory measurements that the attempt has made so far."""

    device: str
    findings: dict[str, Any]
    verdict: dict[str, Any] | None = None  # of the exactness check, if the attempt made its own


@dataclass(frozen=True)
class Timed:
    examples_per_second: float
    seconds: float  # that all of the trial's steps would take


@dataclass(frozen=True)
class Usage:
    """Says what a trial needs of its GPU, and times its steps since the last one. The ledger omits it."""

    share: float  # that the trial now keeps to
    device_bytes: int
    needed_bytes: int  # with headroom and the CUDA context
    host_bytes: int
    steps: int
    examples: int
    seconds: float


@dataclass(frozen=True)
class DeviceUsed:
    """Adds to a trial's cost. The head node makes it."""

    seconds: float  # times the devices that the trial had, or its share of one
    needed_share: float | None = None  # of its GPU's memory

    def __add__(self, other: "DeviceUsed") -> "DeviceUsed":
        needed = [each.needed_share for each in (self, other) if each.needed_share is not None]
        return DeviceUsed(self.seconds + other.seconds, max(needed, default=None))


@dataclass(frozen=True)
class Ended:
    """Says how an attempt ended. The ledger stores only the outcome and the reason."""

    outcome: Outcome
    cause: str | None = None
    fault: Fault | None = None
    advice: str | None = None  # what the user can change
    measured_by: str | None = None  # the earlier trial whose collapse made this one's certain
    stacks: str | None = None  # of a job that was killed because it hung

    @property
    def reason(self) -> str | None:
        source = f", as trial {self.measured_by} measured" if self.measured_by else ""
        return self.cause and self.cause + source + (f". {self.advice}" if self.advice else "")


@dataclass(frozen=True)
class Tested:
    """Holds the winner's metrics on the test split, which are empty if there is no such split."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class Scored:
    """Holds an array with a row for each test example, as the task's `Metric` aggregates it."""

    statistics: Any


Record = (
    Started
    | Notice
    | Caveat
    | Rejected
    | Unread
    | Progress
    | Working
    | Evaluated
    | Stored
    | Saving
    | Measured
    | Timed
    | Usage
    | DeviceUsed
    | Ended
    | Tested
    | Scored
)


def is_awaited(record: Record) -> bool:
    """Returns whether the trial waits until the head node has stored the record and acted on it."""
    may_save_weights = isinstance(record, Progress) and any(key.startswith("eval_") for key in record.metrics)
    return may_save_weights or isinstance(record, Evaluated | Stored | Saving)

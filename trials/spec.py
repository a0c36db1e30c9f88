"""Defines the plain data that the head node sends to a trial."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from pathlib import Path
from typing import Any, Literal

from trials.masking import known
from trials.masking.settings import masked
from trials.storage import Storage

Goal = Literal["maximize", "minimize"]
Job = Literal["train", "merge", "test", "dry_run", "score", "smoke"]
TRAINING_JOBS = ("train", "dry_run")
LABEL_KINDS = ("class", "classes", "tags")  # of the roles whose cells are ids of labels

# These are the entries of a trial's folder.
MODEL, LOG, TENSORBOARD, TRAINER_OUTPUT = "model", "trial.log", "tensorboard", "trainer"
OUTPUT = "output"  # It holds the files that a script has written in the winner's check.
LOG_HISTORY = "log-history.json"  # A script finds these logs in the winner's check.
# Until the merge, a model's folder has only this subfolder and the score, so nothing loads it as a model.
ADAPTER = "adapter"
CHECKPOINTS = ("checkpoint-a", "checkpoint-b")
# In a job that scores a saved model, `model` names that one, and this key has the sweep's own `model`.
BASE_MODEL = "base_model"


class Affects(Flag):
    """Says what a config key bears on. A key that does not say has that of the section around it."""

    NOTHING = 0
    RESULTS = auto()  # `--resume` refuses a change, and `retrain` sweeps again after one
    MEMORY = auto()  # trials that differ in it share no memory measurements
    RETRAINING = auto()  # `--resume` takes a change, but `retrain` sweeps again after one


@dataclass(frozen=True)
class Role:
    """Names a column that a task reads.

    `classes` is any number of classes. A `conversation` has an assistant's turn to learn, a `prompt` is the
    turns before an answer, and a `reply` the turns that answer it. A split holds those three as JSON text.
    """

    name: str
    kind: Literal["text", "class", "classes", "number", "words", "tags", "conversation", "prompt", "reply"]
    required: bool = True


@dataclass(frozen=True)
class HubSource:
    name: str
    subset: str | None = None
    revision: str | None = None
    splits: dict[str, str] = field(default_factory=dict)  # train, validation or test -> the Hub's name


@dataclass(frozen=True)
class DataSource:
    """Says where the rows come from: exactly one of `files`, `hub` and `loader`."""

    folder: str  # the config's folder, which holds the loader's module
    files: dict[str, str | list[str]] = field(default_factory=dict)  # split -> absolute paths or patterns
    hub: HubSource | None = None
    loader: str | None = None
    loader_kwargs: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)  # role -> column, where the names differ
    validation_fraction: float = 0.1
    test_fraction: float | None = None
    seed: int = 0
    # Each is detected unless given.
    encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    header: bool = True  # without one, `columns` holds positions from 1
    labels: list[str] | None = None  # class or tag names, by id


@dataclass(frozen=True)
class Splits:
    """Describes checked rows on disk, with one column per role, under the role's name."""

    directory: str
    rows: dict[str, int]  # train, validation and, if there is one, test
    labels: list[str]  # class or tag names, by id
    fingerprint: str  # of the content, however it was saved
    warnings: list[str] = field(default_factory=list)
    is_test_split_off: bool = False  # from the training rows, by their hash


class Settings(Mapping[str, Any]):
    """Holds one trial's settings, with the swept values applied.

    `settings["training.learning_rate"]` and `settings["training"]["learning_rate"]` are the same.
    """

    def __init__(self, tree: dict[str, Any]) -> None:
        self._tree = tree

    def __getitem__(self, key: str) -> Any:
        node: Any = self._tree
        for part in key.split("."):
            if not isinstance(node, dict) or part not in node:
                raise KeyError(key)
            node = node[part]
        return node

    def __iter__(self) -> Iterator[str]:
        return iter(self._tree)

    def __len__(self) -> int:
        return len(self._tree)

    def __repr__(self) -> str:
        return f"Settings({masked(self._tree, known.current())!r})"


@dataclass(frozen=True)
class MemoryHint:
    """Holds earlier trials' memory measurements. Unless trusted, they only say where to probe first."""

    findings: dict[str, Any]
    is_trusted: bool


@dataclass(frozen=True)
class MemorySpec:
    min_batch_size: int = 1
    limit_bytes: int | None = None
    on_oom: Literal["split", "shrink"] = "split"
    allow_inexact: bool = False
    rescue: bool = False
    max_micro_batch: int | None = None  # set after a kill for host memory
    known: dict[str, MemoryHint] = field(default_factory=dict)  # by device
    verdict: dict[str, Any] | None = None  # of the exactness check, from an earlier trial with the same loss


@dataclass(frozen=True)
class TrialSpec:
    task: str
    settings: Settings
    splits: Splits | None  # None with a custom Trainer, which brings its data
    metric: str
    goal: Goal
    directory: str  # the trial's own folder
    code_folder: str  # where the user's modules are imported from
    memory: MemorySpec = field(default_factory=MemorySpec)
    evaluate_every_epoch: bool = False  # the scheduler compares trials there
    evaluate_at_epochs: tuple[float, ...] = ()  # and at these points inside epochs
    pause_at_epoch: float | None = None
    is_mutated: bool = False  # its checkpoint has another trial's optimizer values
    has_lost_share: bool = False  # sharing a GPU has ended its last attempt
    score: float | None = None  # the best on record, which the saved model should have
    tensorboard: bool = False
    cpus: float = 1
    gpus: float = 0
    workers: int = 1
    checkpoint_seconds: float = math.inf
    stall_seconds: float = math.inf
    storage: Storage = field(default_factory=Storage)
    snapshot: str | None = None  # the folder of the sweep's snapshot, if it has code or local inputs
    hub_commits: dict[str, str] = field(default_factory=dict)  # that earlier trials loaded, by name@revision
    hub_token: str | None = field(default=None, repr=False)  # the head node's
    secrets: known.Secrets = field(default_factory=known.Secrets, repr=False, compare=False)  # to mask

    @property
    def model_dir(self) -> Path:
        """Returns the folder with the weights of the trial's best evaluation."""
        return Path(self.directory, MODEL)

    @property
    def checkpoint_dirs(self) -> list[Path]:
        """Returns two folders that are written in turn, so that a damaged checkpoint leaves the other."""
        return [Path(self.directory, name) for name in CHECKPOINTS]

    @property
    def log_file(self) -> Path:
        return Path(self.directory, LOG)

    @property
    def tensorboard_dir(self) -> Path:
        return Path(self.directory, TENSORBOARD)


@dataclass(frozen=True)
class RankInfo:
    """Places one worker in a data-parallel trial. The first rank listens at `host` and `port`."""

    rank: int
    host: str
    port: int
    own_host: str


@dataclass(frozen=True)
class Assignment:
    job: Job
    spec: TrialSpec
    rank_info: RankInfo | None = None
    # With `resources.gpus: auto` the sweep chooses the GPU, and these variables select it.
    environment: dict[str, str] = field(default_factory=dict)
    share: float | None = None  # of that GPU, at first


def is_better(score: float, best: float | None, goal: Goal) -> bool:
    """Returns whether `score` is finite and strictly better than `best`."""
    if not math.isfinite(score):
        return False
    return best is None or (score > best if goal == "maximize" else score < best)

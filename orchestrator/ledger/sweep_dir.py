"""Says where a sweep's files lie, and who may write them."""

import itertools
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from orchestrator.ledger import listing
from orchestrator.ledger.listing import ownership
from trials.spec import MODEL

if TYPE_CHECKING:
    from orchestrator.config.loader import LoadedConfig

# `status` takes the lock for an instant to see whether it is free.
LOCK_WAIT_SECONDS = 1
LOCK, MAKERS_LOCK = "lock", ".maker.lock"


class Locked(Exception):
    """Another job holds the lock."""


def take_lock(path: Path, refusal: str, wait: float = 0) -> AbstractContextManager[Any]:
    """Returns a held lock, which the kernel frees if its holder dies. Raises Locked with `refusal`."""
    try:
        return FileLock(path).acquire(timeout=wait)
    except Timeout:
        raise Locked(refusal) from None


@dataclass(frozen=True)
class SweepFolder:
    path: Path
    # It is held while this object lives, and tells a folder that is being set up from a killed job's.
    _makers_lock: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def create(cls, output_dir: Path, name: str) -> "SweepFolder":
        stamp = datetime.now(UTC).strftime(listing.STAMP)
        for number in itertools.count(1):
            path = output_dir / name / (stamp if number == 1 else f"{stamp}-{number:03}")
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                continue
            break
        return cls(path, take_lock(path / MAKERS_LOCK, f"{path} is being removed", LOCK_WAIT_SECONDS))

    @classmethod
    def all_in(cls, parent: Path) -> list["SweepFolder"]:
        """Returns every folder in which a sweep has run, in no order, with the user's copies."""
        return list(filter(cls.has_records, map(cls, parent.glob("*/"))))

    @classmethod
    def entries(cls, output_dir: Path, name: str) -> list[listing.Entry]:
        """Returns each sweep of this name once, newest first. Those that cannot be read are among them."""
        return listing.newest_first([each.path for each in cls.all_in(output_dir / name)])

    @classmethod
    def newest_first(cls, output_dir: Path, name: str) -> list["SweepFolder"]:
        return [cls(each.path) for each in cls.entries(output_dir, name)]

    @classmethod
    def of_config(cls, loaded: "LoadedConfig") -> list["SweepFolder"]:
        """Returns them without those of another config, whose file has the same name."""
        entries = cls.entries(loaded.config.output_dir, loaded.config.name)
        return [cls(each.path) for each in ownership.own_entries(loaded, entries)]

    @classmethod
    def begun_by(cls, loaded: "LoadedConfig") -> list["SweepFolder"]:
        """Returns those of the config's sweeps that have a ledger, newest first."""
        return list(filter(cls.has_begun, cls.of_config(loaded)))

    @property
    def id(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"

    @property
    def output_dir(self) -> Path:
        return self.path.parents[1]

    @property
    def ledger(self) -> Path:
        return self.path / listing.LEDGER

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def config(self) -> Path:
        """Returns the file that stands for a config which was given as a dict."""
        return self.path / "config.yaml"

    @property
    def driver_log(self) -> Path:
        return self.path / "driver.log"

    @property
    def delivered(self) -> Path:
        """Returns the file that says how much of the ledger has reached MLflow."""
        return self.path / "delivered"

    def has_begun(self) -> bool:
        return self.ledger.is_file() and _has_a_line(self.ledger)

    def has_records(self) -> bool:
        """Returns whether a sweep has run here, even if its ledger is lost or may not be opened."""
        try:
            return self.has_begun() or self.summary.exists()
        except OSError:  # Whatever reads it says why it cannot.
            return True

    def is_latest(self) -> bool:
        return self.newest_first(self.path.parent.parent, self.path.parent.name)[:1] in ([], [self])

    def has_given_name(self) -> bool:
        return listing.Entry.read(self.path).has_given_name

    def trial(self, trial_id: str) -> Path:
        return self.path / "trials" / trial_id

    def model(self, trial_id: str) -> Path:
        return self.trial(trial_id) / MODEL

    def locked(self, wait: float = LOCK_WAIT_SECONDS) -> AbstractContextManager[Any]:
        return take_lock(self.path / LOCK, f"another process is running the sweep in {self.path}", wait)

    def is_in_use(self) -> bool:
        try:
            with self.locked(wait=0):
                return False
        except Locked:
            return True
        except OSError:  # someone else's folder, which we may only read
            return False


def _has_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().endswith(b"\n")

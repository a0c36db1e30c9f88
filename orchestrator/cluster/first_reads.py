"""Remembers what a sweep's trials have read by themselves, so that later trials are held to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.events import reads_in
from orchestrator.ledger.moves import Place, in_paths_of
from trials.records import Caveat, Ended, Evaluated, Notice, Record, Started
from trials.snapshot import Stamp, hash_file


def hash_if_readable(path: str) -> str:
    try:
        return hash_file(path)
    except OSError:
        return ""


@dataclass
class FirstReads:
    uncopied: dict[str, Stamp]  # files beside the config, which a library may read unseen by Python
    hub_commits: dict[str, str] = field(default_factory=dict)  # by name@revision
    files: dict[str, str] = field(default_factory=dict)  # their hashes

    def replay(self, ledger: Path, today: Place | None = None) -> None:
        for event in in_paths_of(today or Place({}), read_events(ledger)):
            self._compare(reads_in(event))

    def checked(self, records: Sequence[Record]) -> list[Record]:
        """Returns the records with a caveat for each changed file, or ended at a model that has moved."""
        found: list[Record] = []
        for record in records:
            if isinstance(record, Started | Evaluated):
                found += self._compare(record.reads)
                if found and isinstance(found[-1], Ended):
                    return found
            elif isinstance(record, Ended):
                found += self._uncopied_changes()
            found.append(record)
        return found

    def _compare(self, reads: Mapping[str, str]) -> list[Record]:
        caveats: list[Record] = []
        for name, version in reads.items():
            if Path(name).is_absolute():
                if self.files.setdefault(name, version) != version:
                    caveats.append(Caveat(f"{name} has changed since earlier trials read it"))
            elif self.hub_commits.setdefault(name, version) != version:  # It began before the pin was known.
                return [Ended("failed", f"{name} moved on the Hub as the trial began", "crash")]
        return caveats

    def _uncopied_changes(self) -> list[Record]:
        changed = [path for path, stamp in self.uncopied.items() if Stamp.of(path) != stamp]
        for path in changed:
            del self.uncopied[path]
        advice = "If the script reads it, name it in data.files"
        return [Notice(f"{path} has changed, and is too large to copy. {advice}") for path in changed[:3]]

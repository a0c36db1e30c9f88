"""Reads a built-in task's rows as they were when the sweep began, also for a setting sampled later."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.config.dotted_keys import map_values
from orchestrator.config.fingerprint import digest
from orchestrator.preflight import snapshot
from trials.data.loading import load_splits
from trials.data.readers import shards
from trials.errors import InputError
from trials.snapshot import under
from trials.spec import DataSource, Role, Splits


class InputChanged(InputError):
    """Says that the rows which the sweep began with cannot be read any more."""


class Sources:
    """Reads each distinct source once, into a folder of its own under `directory`."""

    def __init__(self, roles: Sequence[Role], directory: Path) -> None:
        self._roles = roles
        self._directory = directory
        self._copies = directory / "sources"
        self._read: dict[str, tuple[DataSource, Splits]] = {}
        self._first: list[tuple[DataSource, Splits]] = []
        self._copied: set[str] = set()

    def splits(self, source: DataSource) -> Splits:
        key = digest(asdict(source))
        if key not in self._read:
            try:
                splits = self._load(source, self._directory / f"data-{key}")
            finally:
                self._verify(source)
            self._read[key] = source, splits
        return self._read[key][1]

    def all_splits(self) -> list[Splits]:
        return [splits for _, splits in self._read.values()]

    def freeze(self, reads_again: bool) -> None:
        """Holds later reads to the rows read so far. Small files are copied for them, if any are expected."""
        self._first = list(self._read.values())
        entries = {text for source, _ in self._first for text in _entries(source)}
        if not reads_again:
            return
        found = [each for text in entries for each in shards.matches(text)]
        inside = [file for each in found if each.is_dir() for file in shards.matches(f"{each}/**")]
        files = set(filter(Path.is_file, found + inside))
        if sum(file.stat().st_size for file in files) <= snapshot.MAX_NAMED_BYTES:
            for file in files:
                under(self._copies, file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, under(self._copies, file))
            self._copied = entries

    def _load(self, source: DataSource, folder: Path) -> Splits:
        if self._copied.issuperset(_entries(source)):
            files = map_values(lambda text, _: str(under(self._copies, text)), source.files)
            source = replace(source, files=files)
        return load_splits(source, self._roles, folder)

    def _verify(self, late: DataSource) -> None:
        """Reads the sources of the start again where `late` shares their origin. This suits a loader too."""
        unverified = _origins(late)
        for source, splits in self._first:
            if shared := unverified & _origins(source):
                unverified -= shared
                with TemporaryDirectory(dir=self._directory) as scratch, suppress(InputError):
                    if self._load(source, Path(scratch)).fingerprint == splits.fingerprint:
                        continue
                raise InputChanged(
                    f"the rows of {' or '.join(sorted(_origins(source)))} have changed since the sweep "
                    "began. Put them back and resume, or start a new sweep"
                )


def _entries(source: DataSource) -> list[str]:
    return [text for each in source.files.values() for text in ([each] if isinstance(each, str) else each)]


def _origins(source: DataSource) -> set[str]:
    return {source.hub.name} if source.hub else {source.loader} if source.loader else set(_entries(source))

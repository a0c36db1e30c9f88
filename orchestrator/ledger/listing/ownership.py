"""Tells apart the sweeps of configs that share a name only because their files do.

A sweep records `config_files`: its config's path from `output_dir`, and then the paths that it has had.
"""

import os
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.ledger.listing import Entry

if TYPE_CHECKING:
    from orchestrator.config.loader import LoadedConfig

_UNPACKED_BY_RAY = "_ray_pkg_"  # A submitted job's folder has a new name after each edit.


def own_entries(loaded: "LoadedConfig", entries: list[Entry]) -> list[Entry]:
    """A sweep that records no file is every config's, and a config that sets its name has every sweep."""
    if not (files := config_files(loaded, entries)):
        return entries
    return [each for each in entries if not _files_of(each) or _files_of(each)[0] in files]


def config_files(loaded: "LoadedConfig", entries: list[Entry]) -> list[str]:
    """Returns what a sweep of this config records, given the sweeps of its name."""
    if loaded.sets_name or _UNPACKED_BY_RAY in str(loaded.path):
        return []
    output_dir = loaded.config.output_dir.resolve()
    own, recorded = os.path.relpath(loaded.path, output_dir), list(filter(None, map(_files_of, entries)))
    places = {file: Path(os.path.normpath(output_dir / file)) for files in recorded for file in files}
    # A file that is still there is another config, such as the original of a copy.
    gone = {file for file, path in places.items() if file != own and not os.path.exists(path)}  # noqa: PTH110
    claimed = {file for files in recorded if files[0] not in {own, *gone} for file in files}
    gone, known = gone - claimed, {own}
    if gone and not any(own in files for files in recorded):  # It has no sweep yet, so it may have moved.
        likeness = {file: _shared_ending(places[file], loaded.path) for file in gone}
        known |= {file for file in gone if likeness[file] == max(likeness.values())}
    for files in recorded:
        if files[0] == own or (files[0] in gone and not known.isdisjoint(files)):
            known |= gone.intersection(files)
    return [own, *sorted(known - {own})]


def _files_of(entry: Entry) -> list[str]:
    return entry.start.get("config_files", [])


def _shared_ending(one: Path, other: Path) -> int:
    pairs = zip(reversed(one.parts), reversed(other.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

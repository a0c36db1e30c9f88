"""Tells apart the sweeps of configs that share a name only because their files do.

A sweep records `config_files`: its config's path from `output_dir`, and then the paths that it has had.
"""

import filecmp
import os
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.ledger.listing import Entry

if TYPE_CHECKING:
    from orchestrator.config.loader import LoadedConfig

_UNPACKED_BY_RAY = "_ray_pkg_"  # A submitted job's folder has a new name after each edit.
_OF_THE_RESULTS = ("output_dir", "storage", "mlflow.tracking_uri")


def own_entries(loaded: "LoadedConfig", entries: list[Entry]) -> list[Entry]:
    """A sweep that records no file is every config's, and a config that sets its name has every sweep."""
    if not (files := config_files(loaded, entries)):
        return entries
    own = {*files, *_other_checkouts(loaded, entries)}
    return [each for each in entries if not _files_of(each) or _files_of(each)[0] in own]


def config_files(loaded: "LoadedConfig", entries: list[Entry]) -> list[str]:
    """Returns what a sweep of this config records, given the sweeps of its name."""
    if loaded.sets_name or _UNPACKED_BY_RAY in str(loaded.path):
        return []
    own = os.path.relpath(loaded.path, loaded.config.output_dir.resolve())
    recorded, same = list(filter(None, map(_files_of, entries))), {own, *_other_checkouts(loaded, entries)}
    places = {file: _place(loaded, file) for file in {file for files in recorded for file in files}}
    # A file that is still there is another config, such as the original of a copy.
    gone = {file for file, path in places.items() if file != own and not os.path.exists(path)}  # noqa: PTH110
    claimed = {file for files in recorded if files[0] not in same and files[0] not in gone for file in files}
    gone, known = gone - claimed, {own}
    if gone and not any(own in files for files in recorded):  # It has no sweep yet, so it may have moved.
        likeness = {file: _shared_ending(places[file], loaded.path) for file in gone}
        best = max(likeness.values())
        known |= {file for file in gone if likeness[file] == best}
    for files in recorded:
        if files[0] in same or (files[0] in gone and not known.isdisjoint(files)):
            known |= gone.intersection(files)
    return [own, *sorted(known - {own})]


def _other_checkouts(loaded: "LoadedConfig", entries: list[Entry]) -> set[str]:
    """Returns the files that can only mean what this config does, as in a deployment's earlier folders."""
    files = {_files_of(each)[0] for each in entries if _files_of(each) and not _has_relative_inputs(each)}
    folder = loaded.path.parent
    names = [loaded.path.name, *(each.name for each in folder.glob("*.py"))]
    return {
        file
        for file in files
        if (other := _place(loaded, file)).name == loaded.path.name
        and filecmp.cmpfiles(folder, other.parent, names, shallow=False)[0] == names
    }


def _has_relative_inputs(entry: Entry) -> bool:
    return any(
        key not in _OF_THE_RESULTS
        and str(value).startswith("/")
        and not str(text).startswith(("/", "~", "$"))
        for key, (value, text) in entry.start.get("written", {}).items()
    )


def _place(loaded: "LoadedConfig", file: str) -> Path:
    return Path(os.path.normpath(loaded.config.output_dir.resolve() / file))


def _files_of(entry: Entry) -> list[str]:
    return entry.start.get("config_files", [])


def _shared_ending(one: Path, other: Path) -> int:
    pairs = zip(reversed(one.parts), reversed(other.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

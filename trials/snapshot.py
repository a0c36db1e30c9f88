"""Describes a sweep's snapshot: the files as they were when it began, and which of them have a copy."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

MANIFEST, COPIES = "manifest.json", "files"  # the entries of a snapshot's folder
MIRROR = "mirror"
# `datasets` writes such a file beside the rows that it loads.
DATASETS_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
_MIRROR_ROOT = re.compile(rf"/[^\"'\n:]*sweep-[0-9a-f]{{16}}/{MIRROR}(?=/)")
_MIRROR_ROOT_IN_PROSE = re.compile(rf"(?<![^\s\"'=(])/[^\s\"':]*sweep-[0-9a-f]{{16}}/{MIRROR}(?=/)")


class Stamp(NamedTuple):
    """Tells cheaply that a file is untouched. Unlike its modification time, its ctime cannot be set back."""

    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, path: str | Path) -> "Stamp | None":
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:
            return None
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass
class Manifest:
    """Lists a snapshot by the head node's paths. The sweep deletes it, so it is no stored format."""

    taken_at: int  # in nanoseconds
    files: dict[str, Stamp] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)  # of the files that the config names
    copied: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)  # symbolic links, with their final targets
    neighbours: list[str] = field(default_factory=list)  # all other entries of `folders`
    inputs: list[str] = field(default_factory=list)  # the paths and patterns as the settings give them
    import_roots: list[str] = field(default_factory=list)

    def write(self, directory: Path) -> None:
        (directory / MANIFEST).write_text(json.dumps(vars(self)))

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        values = json.loads((directory / MANIFEST).read_text())
        return cls(**values | {"files": {path: Stamp(*each) for path, each in values["files"].items()}})


def under(root: Path, path: str | Path) -> Path:
    """Returns the place of an absolute path in a tree that starts at `root`."""
    return root / str(path).lstrip("/")


def with_original_paths(text: str) -> str:
    """Replaces each path in a node's mirror of the snapshot with the path that it mirrors."""
    return _MIRROR_ROOT.sub("", text) if f"/{MIRROR}/" in text else text


def in_users_terms(message: str) -> str:
    """Does the same in a message, where a path ends at a space."""
    return _MIRROR_ROOT_IN_PROSE.sub("", message)


def hash_file(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

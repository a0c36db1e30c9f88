"""Brings a trial's inputs to the node that runs it."""

import hashlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from trials.spec import Settings, TrialSpec
from trials.storage import Storage, StorageFailed

INPUTS = "inputs"  # under the storage's root, with one entry for each dataset, snapshot or model to score
MARKER = "marker"


def node_folder(head: Storage) -> Path:
    """Returns the folder in which this node keeps its own files of a sweep."""
    digest = hashlib.sha256(repr(head).encode()).hexdigest()[:16]
    return Path(tempfile.gettempdir()).resolve() / f"sweep-{digest}"


def on_this_node(storage: Storage) -> Storage:
    return storage if storage.bucket is None else replace(storage, root=node_folder(storage))


def relocated(spec: TrialSpec, rank: int) -> TrialSpec:
    """Returns the spec with a folder that this node can write to."""
    storage = on_this_node(spec.storage)
    if storage is spec.storage:
        return spec
    storage = replace(storage, root=storage.root / f"rank-{rank}")
    directory = storage.root / Path(spec.directory).relative_to(spec.storage.root)
    return replace(spec, storage=storage, directory=str(directory))


def log_file_of(spec: TrialSpec, rank: int) -> Path:
    path = relocated(spec, rank).log_file
    return path.with_stem(f"rank-{rank}") if rank else path


def with_inputs(spec: TrialSpec, head: Storage) -> TrialSpec:
    """Returns the spec with this node's copy of each input, which it fetches once for all its trials."""
    storage = on_this_node(head)

    def fetched(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: fetched(item) for key, item in value.items()}
        if not (isinstance(value, str) and Path(value).is_relative_to(head.root / INPUTS)):
            return value
        inside = Path(value).relative_to(head.root)
        _fetch(storage, storage.root.joinpath(*inside.parts[:2]))
        return str(storage.root / inside)

    splits = spec.splits and replace(spec.splits, directory=fetched(spec.splits.directory))
    settings = Settings(fetched(dict(spec.settings)))
    return replace(spec, splits=splits, settings=settings, snapshot=fetched(spec.snapshot))


def sees(head: Storage) -> bool:
    """Returns whether this node reaches the head node's storage."""
    storage = on_this_node(head)
    return storage.receive(storage.root / INPUTS / MARKER)


def _fetch(storage: Storage, entry: Path) -> None:
    if storage.bucket is None:
        return
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        if not entry.exists() and not storage.receive(entry):
            raise StorageFailed(f"the trial's input {entry.name} is missing from the bucket")

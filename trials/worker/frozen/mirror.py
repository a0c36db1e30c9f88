"""Lays a snapshot out on a node as the head node's own tree, so that relative paths lead where they did.

Copied files are copies here too, and every other entry is a link to the original. The mirror lies outside
the sweep's folder, because whatever copied that folder would follow the links.
"""

import os
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import (
    BYTECODE_SUFFIXES,
    EXTENSION_SUFFIXES,
    SOURCE_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    SourceFileLoader,
    SourcelessFileLoader,
)
from pathlib import Path
from typing import Any

from filelock import FileLock

from trials.snapshot import COPIES, MIRROR, Manifest, Stamp, under
from trials.spec import Settings, TrialSpec

_LOADERS = (
    (ExtensionFileLoader, EXTENSION_SUFFIXES),
    (SourceFileLoader, SOURCE_SUFFIXES),
    (SourcelessFileLoader, BYTECODE_SUFFIXES),
)


class Mirror:
    def __init__(self, node_folder: Path, snapshot: Path) -> None:
        """Builds the mirror in `node_folder`, unless an earlier job of this snapshot has."""
        self.root = node_folder / MIRROR
        self.manifest = manifest = Manifest.read(snapshot)
        self.notes = node_folder / f"notes-{manifest.taken_at}"  # shared by this node's jobs
        node_folder.mkdir(mode=0o700, exist_ok=True)
        with FileLock(node_folder / f"{MIRROR}.lock"):
            if not self.notes.exists():
                release(node_folder)
                self._build(snapshot / COPIES)
                self.notes.mkdir()
                manifest.write(self.notes)

    def enter(self, spec: TrialSpec) -> TrialSpec:
        """Redirects this process's imports, and returns the spec with the mirror's paths."""
        roots = self.manifest.import_roots

        def mirrored_finder(entry: str) -> FileFinder:
            path = os.path.abspath(entry)  # noqa: PTH100
            if not any(map(Path(path).is_relative_to, roots)) or not under(self.root, path).is_dir():
                raise ImportError
            if under(self.root, path).resolve() == Path(path).resolve():  # It is a virtual environment's.
                raise ImportError
            return FileFinder(str(under(self.root, path)), *_LOADERS)

        sys.path += [root for root in roots if root not in sys.path]
        sys.path_hooks.insert(0, mirrored_finder)
        sys.path_importer_cache.clear()
        tree = dict(spec.settings)
        for section, key in (("model", "name"), ("data", "files")):
            if key in tree.get(section, {}):
                tree[section] = tree[section] | {key: self._mirrored(tree[section][key])}
        folder = str(under(self.root, spec.code_folder)) if roots else spec.code_folder
        return replace(spec, settings=Settings(tree), code_folder=folder)

    def _mirrored(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._mirrored(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._mirrored, value))
        return str(under(self.root, value)) if value in self.manifest.inputs else value

    def _build(self, copies: Path) -> None:
        manifest = self.manifest
        for folder in manifest.folders:
            under(self.root, folder).mkdir(parents=True, exist_ok=True)
        for path in manifest.copied:
            shutil.copy(under(copies, path), under(self.root, path))
            os.utime(under(self.root, path), ns=(manifest.files[path].mtime,) * 2)
        for path, target in manifest.links.items():
            under(self.root, path).symlink_to(under(self.root, target))
        for path in filter(os.path.lexists, {*manifest.files, *manifest.neighbours} - {*manifest.copied}):
            under(self.root, path).symlink_to(path)


def is_as_copied(copy: Path, original: Stamp) -> bool:
    stamp = Stamp.of(copy)
    # Some file systems keep only whole seconds.
    return stamp is not None and stamp.size == original.size and stamp.mtime in _roundings(original.mtime)


def _roundings(nanoseconds: int) -> tuple[int, int]:
    return nanoseconds, nanoseconds - nanoseconds % 10**9


def release(node_folder: Path) -> None:
    """Removes the mirror. What a script has written in it moves to where the script meant to write."""
    root = node_folder / MIRROR
    for notes in node_folder.glob("notes-*"):
        with suppress(OSError):
            _return_outputs(root, Manifest.read(notes))
        shutil.rmtree(notes, ignore_errors=True)
    shutil.rmtree(root, ignore_errors=True)


def _return_outputs(root: Path, manifest: Manifest) -> None:
    if not (manifest.import_roots and Path(manifest.import_roots[0]).is_dir()):
        return
    for outer, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__"]
        for written in (Path(outer, name) for name in names):
            original = Path("/", written.relative_to(root))
            stamp = manifest.files.get(str(original))
            if (
                written.is_symlink()
                or str(original) in manifest.hashes
                or (stamp and is_as_copied(written, stamp))
            ):
                continue
            if (now := Stamp.of(original)) and now.ctime > manifest.taken_at:  # Both have changed.
                original = original.with_name(f"{original.name}.from-trials")
            with suppress(OSError):
                original.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(written, original)

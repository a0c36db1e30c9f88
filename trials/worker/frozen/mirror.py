"""Lays a snapshot out on a node as the head node's own tree, so that relative paths lead where they did.

Copied files are copies here too, and every other entry is a link to the original. The mirror lies outside
the sweep's folder, because whatever copied that folder would follow the links.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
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
from os.path import realpath  # It is bound here, since a script's own is replaced.
from pathlib import Path
from typing import Any

from filelock import FileLock

from trials.script_values import map_script_values
from trials.snapshot import COPIES, MIRROR, Manifest, Stamp, under
from trials.spec import BASE_MODEL, Settings, TrialSpec
from trials.tasks import is_script

_LOADERS = (
    (ExtensionFileLoader, EXTENSION_SUFFIXES),
    (SourceFileLoader, SOURCE_SUFFIXES),
    (SourcelessFileLoader, BYTECODE_SUFFIXES),
)
_DISCARDS_OUTPUTS = "discards-outputs"


class Mirror:
    def __init__(self, node_folder: Path, snapshot: Path) -> None:
        """Builds the mirror in `node_folder`, unless an earlier job of this snapshot has."""
        self.root = node_folder / MIRROR
        self.manifest = manifest = Manifest.read(snapshot)
        self.notes = node_folder / f"notes-{manifest.taken_at}"  # shared by this node's jobs
        node_folder.mkdir(mode=0o700, exist_ok=True)
        with self._lock():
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
        for section in tree.keys() & {"model", BASE_MODEL}:  # A template's file is an input too.
            tree[section] = self._mirrored(tree[section])
        if "files" in tree.get("data", {}):
            tree["data"] = tree["data"] | {"files": self._mirrored(tree["data"]["files"])}
        if is_script(spec.task) and "script" in tree:
            frozen = {*self.manifest.inputs, *roots}

            def mirrored_text(_: str, value: Any) -> Any:
                """Leaves a relative path, which leads into the mirror as it is."""
                path = os.path.normpath(os.path.expanduser(value)) if isinstance(value, str) else ""  # noqa: PTH111
                return f"{self.root}{path}{'/' * value.endswith('/')}" if path in frozen else value

            tree["script"] = map_script_values(mirrored_text, tree["script"])
        folder = str(under(self.root, spec.code_folder)) if roots else spec.code_folder
        return replace(spec, settings=Settings(tree), code_folder=folder)

    def unfold_scanned_folders(self) -> None:
        """Lets `os.walk` and the like, which skip links to folders, find what they do in a plain run."""
        scanned: set[Path] = set()

        def on_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event != "os.scandir" or isinstance(arguments[0], int):
                return
            with suppress(OSError, ValueError):  # The script's own call reports what is wrong.
                folder = Path(realpath(os.fsdecode(arguments[0] or ".")))
                if folder.is_relative_to(self.root) and folder not in scanned:
                    with self._lock():
                        for entry in folder.iterdir():
                            self._unfold(entry)
                    scanned.add(folder)

        sys.addaudithook(on_event)

    def discard_outputs(self) -> None:
        """Keeps what is written in the mirror from moving to the config's folder."""
        (self.notes / _DISCARDS_OUTPUTS).touch()

    def _unfold(self, link: Path) -> None:
        """Replaces a link to an original folder with a folder of links."""
        original = _original(self.root, link)
        if link.name.startswith(".") or not link.is_symlink() or link.readlink() != original:
            return
        if original == self.root.parent or original.is_symlink() or not os.access(f"{original}/", os.R_OK):
            return
        draft = Path(tempfile.mkdtemp(dir=self.notes))
        for entry in original.iterdir():
            (draft / entry.name).symlink_to(entry)
        link.unlink()
        draft.rename(link)

    def _lock(self) -> FileLock:
        return FileLock(self.root.with_suffix(".lock"))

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
    """Removes the mirror. What a build function has written in it moves to where it meant to write."""
    root = node_folder / MIRROR
    for notes in node_folder.glob("notes-*"):
        with suppress(OSError):
            if not (notes / _DISCARDS_OUTPUTS).exists():
                _return_outputs(root, Manifest.read(notes))
        shutil.rmtree(notes, ignore_errors=True)
    shutil.rmtree(root, ignore_errors=True)


def _return_outputs(root: Path, manifest: Manifest) -> None:
    if not (manifest.import_roots and Path(manifest.import_roots[0]).is_dir()):
        return
    outputs = list(_outputs(root, manifest))
    # A script that renames a file which has no copy, to keep it, has renamed only the link to it.
    still_needed = {each.readlink() for each in outputs if each.is_symlink()}
    for written in outputs:
        place, now = _original(root, written), Stamp.of(_original(root, written))
        if place in still_needed or (now and now.ctime > manifest.taken_at):  # Both may have changed.
            place = place.with_name(f"{place.name}.from-trials")
        with suppress(OSError):
            _move(root, written, place)


def _outputs(root: Path, manifest: Manifest) -> Iterator[Path]:
    """Yields the files and the links that scripts have made or changed."""
    for outer, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__"]
        for path in (Path(outer, name) for name in (*inner, *names)):
            original = str(_original(root, path))
            if path.is_symlink():
                target = manifest.links.get(original)
                is_output = path.readlink() != (under(root, target) if target else Path(original))
            else:
                stamp = manifest.files.get(original)
                is_output = not path.is_dir() and not (stamp and is_as_copied(path, stamp))
            if is_output and original not in manifest.hashes:
                yield path


def _move(root: Path, written: Path, place: Path) -> None:
    """Moves in two steps, so that a full disk or a kill leaves what was there whole."""
    draft = place.with_name(f".draft-{os.getpid()}")
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        if written.is_symlink():
            target = written.readlink()
            draft.symlink_to(_original(root, target) if target.is_relative_to(root) else target)
        else:
            shutil.move(written, draft)
        draft.replace(place)
    finally:
        draft.unlink(missing_ok=True)


def _original(root: Path, path: Path) -> Path:
    return Path("/", path.relative_to(root))

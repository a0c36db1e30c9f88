"""Verifies the files that a job reads where they are, since they are too large to copy or are not named."""

import hashlib
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import source_from_cache
from os.path import realpath  # It is bound here, since a script's own is replaced.
from pathlib import Path
from typing import Any

from trials.importing import is_installed
from trials.records import Ended
from trials.snapshot import Stamp, hash_file, under, with_original_paths
from trials.worker.frozen.mirror import Mirror, is_as_copied

MAX_WATCHED = 100  # files that one job opens by itself
_WRITTEN = "written by a trial"
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/run/", "/var/run/")
_ADVICE = "Put it back and resume, or start a new sweep"


class FileGuard:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        manifest = mirror.manifest
        self._copies = manifest.hashes.keys() & manifest.copied
        self._stamps = {path: Stamp.of(path) for path in manifest.hashes.keys() - self._copies}
        self._opened: set[str] = set()
        self._unnamed: dict[str, Stamp | None] = {}
        self._changed: list[str] = []
        self._ignored: tuple[str, ...] = ()
        self.is_building = (
            True  # What a script reads before its training starts is an input, wherever it lies.
        )
        self.reads: dict[str, str] = {}  # the hash of each file that the script has opened by itself

    def watch(self, ignored: Sequence[Path]) -> None:
        """Notes from now on which files Python code opens, outside the folders in `ignored`."""
        self._ignored = (*_SYSTEM, *(f"{each}/" for each in ignored))
        sys.addaudithook(self._on_event)

    def failure(self) -> Ended | None:
        """Returns why the job must not go on, or store what it has learned."""
        mirror, manifest = self._mirror, self._mirror.manifest
        for path in self._copies:
            if not is_as_copied(under(mirror.root, path), manifest.files[path]):
                return _stop(f"a trial has changed its input {path}", "Let the script write elsewhere")
        for path, at_start in self._stamps.items():
            stamp = Stamp.of(path)
            if stamp is None:
                return _stop(f"{path} is gone, or the node {platform.node()} cannot see it", _ADVICE)
            if stamp != manifest.files[path] and self._hash(path, stamp) != manifest.hashes[path]:
                return _stop(f"{path} has changed since the sweep began, and is too large to copy", _ADVICE)
            if stamp != at_start:  # It is as it was, but need not have been so while it was read.
                return Ended("failed", f"{path} was touched while the trial read it", "crash")
        for path, at_start in list(self._unnamed.items()):
            if Stamp.of(path) != at_start:
                self._compare(path)
        for path in self._changed:
            if self._note(path).read_text() != _WRITTEN:
                cause = f"{path}, which the script reads, has changed since the sweep began"
                return _stop(cause, f"{_ADVICE}. To have it copied, name it in data.files")
        return None

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, is_write = arguments[0], bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        elif event == "os.rename":
            path, is_write = arguments[1], True
        else:
            return
        if isinstance(path, str | os.PathLike):
            with suppress(OSError, ValueError):  # The script's own call reports what is wrong.
                self._on_open(os.path.abspath(os.fsdecode(path)), is_write)  # noqa: PTH100

    def _on_open(self, path: str, is_write: bool) -> None:
        if "/__pycache__/" in path:  # An import opens the bytecode in place of the module.
            if is_write:
                return
            path = source_from_cache(path)
        if not is_write and (path in self._opened or len(self.reads) >= MAX_WATCHED):
            return
        mirror = self._mirror
        meant = with_original_paths(path)
        is_mirrored = meant != path  # A script's private view of the mirror counts.
        if is_mirrored and not is_write and meant in mirror.manifest.hashes:
            return  # This spares each file of a large input the following of its links.
        is_foreign = not is_mirrored and ("/." in path or path.startswith(self._ignored))
        if is_foreign or is_installed(path):
            return
        real = realpath(path)
        original = real.removeprefix(str(mirror.root))
        is_private = is_mirrored and not path.startswith(f"{mirror.root}/")
        if is_private and (is_write or with_original_paths(original) != original):
            return  # The file is the job's own, or is about to be.
        if is_write:
            self._write(self._note(original), _WRITTEN)
            self.reads.pop(original, None)
            return
        self._opened |= {path, real}
        is_covered = original in mirror.manifest.hashes and (is_mirrored or original in self._stamps)
        if is_covered or (real != original and path.endswith(".py")) or not Path(real).is_file():
            return
        copied = mirror.manifest.files.get(original)
        if real != original and not (copied and is_as_copied(Path(real), copied)):
            return  # A trial has made it, perhaps unseen by Python, as torch.save does.
        if self._note(original).exists() and self._note(original).read_text() == _WRITTEN:
            return
        if path.endswith("config.json"):  # safetensors opens the weights beside it, unseen by Python.
            for weights in Path(path).parent.glob("*.safetensors"):
                self._on_open(str(weights), is_write=False)
        self.reads[original] = self._hash(real, Stamp.of(real))[:16]
        # A callback may poll a file elsewhere, so a change to that gets only the head node's caveat.
        is_input = self.is_building or is_mirrored or original in mirror.manifest.files
        if real == original and is_input:
            self._compare(real)

    def _compare(self, path: str) -> None:
        """Compares a file with what the first job on this node has read."""
        stamp = self._unnamed[path] = Stamp.of(path)
        found = self._hash(path, stamp)
        if not self._note(path).exists():
            self._write(self._note(path), self._mirror.manifest.hashes.get(path, found))
        if self._note(path).read_text() != found:
            self._changed.append(path)

    def _hash(self, path: str, stamp: Stamp | None) -> str:
        """Hashes each state of a file once on a node."""
        if stamp is None:
            return "missing"
        note = self._note(f"{path} {stamp}")
        if not note.exists():
            self._opened.add(path)
            self._write(note, hash_file(path))
        return note.read_text()

    def _note(self, subject: str) -> Path:
        return self._mirror.notes / hashlib.sha256(os.fsencode(subject)).hexdigest()

    def _write(self, note: Path, text: str) -> None:
        draft = note.with_suffix(f".{os.getpid()}")
        draft.write_text(text)
        draft.replace(note)


def _stop(cause: str, advice: str) -> Ended:
    return Ended("failed", cause, "setup", advice)

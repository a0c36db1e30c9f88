"""The files that a sweep's nodes share: under a mounted path, or mirrored in a bucket."""

import contextlib
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any


class StorageFailed(Exception):
    """A file could not be written or fetched. What was stored before is untouched."""


@dataclass(frozen=True)
class Storage:
    """Without a bucket every node sees `root` itself, and nothing has to travel."""

    root: Path = Path()
    bucket: str | None = None
    prefix: str = ""  # the sweep's place in the bucket

    def publish(self, draft: Path, folder: Path) -> None:
        """Makes the draft the folder, so that a kill at any point leaves the old one or the new one."""
        aside = _set_aside(folder)
        if folder.exists():
            _remove(aside)
            folder.rename(aside)
        draft.rename(folder)
        _remove(aside)
        self.send(folder)

    def send(self, path: Path) -> None:
        if self.bucket is None:
            return
        # One object, because a bucket replaces an object atomically, and a folder not.
        files, key = self._object(path)
        with files.open_output_stream(key) as stream, tarfile.open(fileobj=stream, mode="w|") as archive:
            archive.add(path, path.name)

    def receive(self, path: Path) -> bool:
        """Puts what was last published at `path` on this node. False if there is nothing."""
        if self.bucket is None:
            if not path.exists() and _set_aside(path).exists():
                _set_aside(path).rename(path)
            return path.exists()
        files, key = self._object(path)
        if not files.get_file_info(key).is_file:
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as draft:
            with files.open_input_stream(key) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
                archive.extractall(draft, filter="data")
            _remove(path)
            Path(draft, path.name).rename(path)
        return True

    def discard(self, path: Path) -> None:
        for each in (path, _set_aside(path), draft_of(path)):
            _remove(each)
        if self.bucket is not None:
            files, key = self._object(path)
            with contextlib.suppress(FileNotFoundError):
                files.delete_file(key)

    def _object(self, path: Path) -> tuple[Any, str]:
        files, base = _open_bucket(self.bucket)
        return files, f"{base.rstrip('/')}/{self.prefix}/{path.relative_to(self.root).as_posix()}.tar"


def draft_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.draft")


def _set_aside(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.old")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@cache
def _open_bucket(uri: str) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem

    return FileSystem.from_uri(uri)

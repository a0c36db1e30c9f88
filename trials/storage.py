"""Stores the files that a sweep's nodes share, under a mounted path or mirrored in a bucket."""

import contextlib
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any


class StorageFailed(Exception):
    """Says that a file could not be written or fetched. What was stored before is untouched."""


@dataclass(frozen=True)
class Storage:
    """Mirrors `root` in a bucket. Without a bucket, every node must see `root` itself."""

    root: Path = Path()
    bucket: str | None = None
    prefix: str = ""  # the sweep's place in the bucket

    def publish(self, temporary: Path, folder: Path) -> None:
        """Replaces `folder` with `temporary`. A kill at any point leaves either the old or the new one."""
        aside = _set_aside(folder)
        if folder.exists():
            _remove(aside)
            folder.rename(aside)
        temporary.rename(folder)
        _remove(aside)
        self.send(folder)

    def send(self, path: Path) -> None:
        if self.bucket is None:
            return
        # A folder is stored as one object, because a bucket can replace only an object atomically.
        files, key = self._object(path)
        with files.open_output_stream(key) as stream, tarfile.open(fileobj=stream, mode="w|") as archive:
            archive.add(path, path.name)

    def receive(self, path: Path) -> bool:
        """Puts what was last published at `path` on this node, and returns whether there was any."""
        if self.bucket is None:
            if not path.exists() and _set_aside(path).exists():
                _set_aside(path).rename(path)
            return path.exists()
        files, key = self._object(path)
        if not files.get_file_info(key).is_file:
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary:
            with files.open_input_stream(key) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
                archive.extractall(temporary, filter="data")
            _remove(path)
            Path(temporary, path.name).rename(path)
        return True

    def discard(self, path: Path) -> None:
        for each in (path, _set_aside(path), temporary_path(path)):
            _remove(each)
        if self.bucket is not None:
            files, key = self._object(path)
            with contextlib.suppress(FileNotFoundError):
                files.delete_file(key)

    def names_in(self, folder: Path) -> set[str]:
        if self.bucket is None:
            return {each.name for each in folder.glob("*")}
        from pyarrow.fs import FileSelector

        files, key = self._object(folder)
        found = files.get_file_info(FileSelector(key.removesuffix(".tar"), allow_not_found=True))
        return {each.base_name.removesuffix(".tar") for each in found}

    def _object(self, path: Path) -> tuple[Any, str]:
        files, base = _open_bucket(self.bucket)
        return files, f"{base.rstrip('/')}/{self.prefix}/{path.relative_to(self.root).as_posix()}.tar"


def temporary_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.draft")


def write_atomically(path: Path, text: str) -> None:
    temporary_path(path).write_text(text)
    temporary_path(path).replace(path)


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

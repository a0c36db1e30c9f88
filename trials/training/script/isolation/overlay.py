"""Gives a job a private view of a tree of files: links to what is there, and a copy of what it changes.

A folder is a single link until the job writes in it or scans the folder around it. So the cost follows what
the script does, and not how many files there are.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from os.path import islink, lexists, realpath  # A script's `os.path.realpath` is replaced.
from pathlib import Path

from filelock import FileLock

from trials.snapshot import DATASETS_CACHE, Stamp, under

_MAX_LINKS = 40  # in one path, as in Linux


class Overlay:
    def __init__(self, root: Path, base: Path) -> None:
        """Makes `root` a view of `base`, which is a node's mirror of the snapshot, or else `/`.

        The two folders above `root` are the job's and the node's own, and the view leaves them out.
        """
        self.root = root
        self._base = base
        self._copies: dict[Path, Stamp | None] = {}
        root.mkdir(parents=True)
        self._fill(root, base)

    def holds(self, path: Path | str) -> bool:
        return f"{path}/".startswith(f"{self.root}/")

    def place(self, path: Path) -> Path:
        """Returns the view's path for an absolute path, be that an original's or the mirror's."""
        return path if self.holds(path) else under(self.root, self._original(path))

    def stands_in(self, path: Path | str) -> bool:
        """Returns whether a path of the view is a link to something outside it."""
        target = _target(path)
        return target.startswith("/") and self.holds(path) and not self.holds(target)

    def resolve(self, path: Path, unfolds: bool = False) -> Path:
        """Follows the links in a path, but not out of the view. It may unfold each folder on its way."""
        # It works on texts, since a script may come here for each file of its data.
        text = str(path.absolute())
        here, links = str(self.root) if self.holds(text) else "", 0
        parts = text.removeprefix(here).split("/")[::-1]
        while parts:
            if (part := parts.pop()) in ("", "."):
                continue
            there = here.rpartition("/")[0] if part == ".." else f"{here}/{part}"
            if not (target := _target(there)) or links > _MAX_LINKS:
                here = there
            elif self.stands_in(there):
                if unfolds:
                    self._unfold(Path(there))
                here = there
            else:
                here = "" if target.startswith("/") else here
                parts += reversed(target.split("/"))
                links += 1
        return Path(here or "/")

    def add(self, path: Path) -> Path:
        """Returns the place of any absolute path. The mirror may lack it, or a folder above it."""
        for each in reversed((path, *path.parents)):
            place = self.resolve(self.place(each).parent, unfolds=True) / self.place(each).name
            if not lexists(place):
                if each.exists():
                    place.symlink_to(each)
                elif each != path:
                    place.mkdir()
        return self.place(path)

    def unfold_inside(self, folder: Path) -> None:
        """Lets `os.walk` and the like, which skip links to folders, find what they do in a plain run."""
        if realpath(folder) == str(folder):  # Beyond a link, the mirror does so, once for all jobs.
            for entry in folder.iterdir():
                if not entry.name.startswith("."):
                    with suppress(OSError):
                        self._unfold(entry)

    def own_file(self, path: Path, keeps_content: bool = True, is_read: bool = False) -> None:
        """Replaces a link to a file with a file of the job's own. The path must be resolved and unfolded."""
        if not self.stands_in(path) or (path.exists() and not path.is_file()):  # It may be a device.
            return
        with self._lock():
            if not self.stands_in(path):
                return
            if not path.exists():
                path.unlink()
                return
            draft = self.root.with_name("draft")
            # The sweep's watch on a script's inputs passes over a path in bytes.
            shutil.copyfile((path if is_read else bytes(path)) if keeps_content else os.devnull, draft)
            shutil.copystat(path, draft)
            draft.replace(path)
            self._copies[path] = Stamp.of(path) if keeps_content else None

    def written(self) -> Iterator[Path]:
        """Yields the files that the job has made or changed, but for caches."""
        for outer, inner, names in os.walk(self.root):
            inner[:] = [name for name in inner if name != "__pycache__"]
            for path in (Path(outer, name) for name in names if not DATASETS_CACHE.fullmatch(name)):
                if not path.is_symlink() and path.is_file() and Stamp.of(path) != self._copies.get(path):
                    yield path

    def _unfold(self, link: Path) -> None:
        """Replaces a link to a folder with a folder of links."""
        if not (link.is_dir() and self.stands_in(link)):
            return
        with self._lock():  # The workers of a data loader, or of `datasets`, may come here at once.
            if self.stands_in(link):
                draft = Path(tempfile.mkdtemp(dir=self.root.parent))
                self._fill(draft, link.readlink())
                link.unlink()
                draft.rename(link)

    def _fill(self, folder: Path, source: Path) -> None:
        # It uses no `Path`, which would take most of the time in a folder of many files.
        originals = str(self._original(source)).rstrip("/")
        left_out = (f"{originals}/__pycache__", str(self.root.parents[1]))
        # Unlike a scan, a listing does not make the mirror unfold the folders inside.
        for name in os.listdir(source):  # noqa: PTH208
            entry, original = f"{str(source).rstrip('/')}/{name}", f"{originals}/{name}"
            if original in left_out:
                continue
            # The user's own links lead to the view too, so that both names show what the job writes.
            if islink(original) or (islink(entry) and os.readlink(entry) != original):  # noqa: PTH114, PTH115
                real = self._original(Path(realpath(entry)))
                if real != Path(original) and lexists(under(self._base, real)):
                    entry = str(under(self.root, real))
            os.symlink(entry, f"{folder}/{name}")  # noqa: PTH211

    def _original(self, path: Path) -> Path:
        return Path("/", path.relative_to(self._base)) if path.is_relative_to(self._base) else path

    def _lock(self) -> FileLock:
        return FileLock(self.root.with_suffix(".lock"))


def _target(path: Path | str) -> str:
    try:
        return os.readlink(path)  # noqa: PTH115
    except OSError:
        return ""

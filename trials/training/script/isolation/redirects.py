"""Leads the absolute paths of a script's outputs into its job's overlay, for writing and for reading."""

import builtins
import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import tokenizers
import torch

from trials.training.script.isolation.overlay import Overlay
from trials.training.script.isolation.patches import HUB_LIBRARIES, Patches

_TAKE_A_PATH = (
    *("open", "stat", "access", "listdir", "scandir", "readlink", "chdir", "mkdir", "rmdir", "remove"),
    *("unlink", "chmod", "utime", "truncate", "listxattr", "getxattr", "setxattr"),
)
_PATH_KEYWORDS = {
    *("path", "file", "filename", "f", "save_directory", "folder", "where", "dest", "output_file"),
    *("dst", "source"),
}
_NATIVE_READERS = ("safe_open", "memory_map", "read_parquet", "read_table")
# Libraries have more ways to open these outside Python, where a path cannot be replaced.
_READ_NATIVELY = {".arrow", ".parquet", ".feather", ".h5", ".hdf5", ".onnx", ".faiss", ".db", ".sqlite"}


class Redirects:
    def __init__(self, overlay: Overlay, patches: Patches, exempt: Iterable[Path]) -> None:
        """Paths in `exempt` stay where they are, even inside a folder that is redirected."""
        self._overlay = overlay
        self._patches = patches
        self._places: dict[Path, Path | None] = dict.fromkeys(exempt)  # The nearest folder decides.
        self._redirected: tuple[str, ...] = ()  # each with a slash at its end
        self._thread = threading.local()
        self.shadowed: dict[Path, Path] = {}  # the user's files that a library would read, by their places

    @property
    def is_suspended(self) -> bool:
        return getattr(self._thread, "is_suspended", False)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lets this thread see the files as they are, for the work on the overlay itself."""
        before, self._thread.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self._thread.is_suspended = before

    def exempt(self, path: Path) -> None:
        self._places[path] = None

    def is_exempt(self, path: Path) -> bool:
        nearest = self._nearest(path)
        return "__pycache__" in path.parts or (nearest is not None and self._places[nearest] is None)

    def add(self, path: Path) -> Path:
        """Redirects a file or a folder from now on, and returns where it is to be written."""
        with self.suspended():
            real = self._overlay.resolve(path)
            if self._overlay.holds(real) or self.is_exempt(real):
                return path.absolute()
            is_first, place = not self._redirected, self.place(real) or self._overlay.add(real)
            self._places[real] = self._places[_normal(path)] = place
            self._redirected = tuple(f"{each}/".replace("//", "/") for each, to in self._places.items() if to)
        if is_first:  # Most scripts write only by relative paths, and need none of this.
            self._patch()
        return place

    def may_cover(self, path: str | os.PathLike[str]) -> bool:
        """Rules most paths out cheaply, since each read of a script's data comes here."""
        return bool(self._redirected) and f"{os.path.normpath(path)}/".startswith(self._redirected)

    def place(self, path: Path) -> Path | None:
        """Returns where an absolute path is redirected to, if it is."""
        nearest = self._nearest(path) if self.may_cover(path) else None
        if nearest is None or (place := self._places[nearest]) is None or "__pycache__" in path.parts:
            return None
        return place / path.relative_to(nearest)

    def applied(self, given: Any) -> Any:
        """Returns what to call a function with in place of a path, or of whatever else it takes there."""
        if self.is_suspended or not isinstance(given, str | os.PathLike) or not self.may_cover(given):
            return given
        if (place := self.place(path := _normal(given))) is None:
            return given
        with self.suspended():
            if path.suffix in _READ_NATIVELY and path.is_file():
                self.shadowed[place] = path
        return str(place)

    def _nearest(self, path: Path) -> Path | None:
        return next((each for each in (path, *path.parents) if each in self._places), None)

    def _patch(self) -> None:
        wrap, first = self._patches.wrap, partial(with_path, self.applied, 0)
        for name in vars(os).keys() & _TAKE_A_PATH:
            wrap(os, name, first)
        for owner, name in (
            (builtins, "open"),
            (io, "open"),
            (torch, "load"),
            (tokenizers.Tokenizer, "from_file"),
        ):
            wrap(owner, name, first)
        for name in ("rename", "replace", "link"):
            wrap(os, name, self._move)
        wrap(os, "symlink", partial(with_path, self.applied, 1))
        wrap(os, "lstat", self._lstat)

        def patch_module(module: ModuleType) -> None:
            for name in vars(module).keys() & _NATIVE_READERS:
                wrap(module, name, first)

        self._patches.for_modules(("safetensors", "pyarrow", "pandas", *HUB_LIBRARIES), patch_module)

    def _move(self, move: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
        if (source := self.applied(src)) is not src:  # A script may save under a draft's name first.
            self.add(Path(dst))
        move(source, self.applied(dst), **options)

    def _lstat(self, lstat: Callable[..., Any], path: Any, **options: Any) -> Any:
        """Hides the overlay's links, which would lead back to the path that was asked for."""
        if (place := self.applied(path)) is not path and self._overlay.stands_in(Path(place)):
            return Path(place).stat()
        return lstat(place, **options)


def with_path(change: Callable[[Any], Any], at: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function with a change to its path, which is the argument number `at` or is given by name."""
    if len(args) > at:
        return function(*args[:at], change(args[at]), *args[at + 1 :], **kwargs)
    return function(*args, **kwargs | {name: change(kwargs[name]) for name in kwargs.keys() & _PATH_KEYWORDS})


def _normal(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100

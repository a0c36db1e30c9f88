"""Steps in before each of a script's writes, and bars its other effects while it is sealed."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import tokenizers
import torch

from trials.errors import InputError
from trials.importing import is_installed
from trials.training.script.isolation.outputs import holds_a_run
from trials.training.script.isolation.overlay import Overlay
from trials.training.script.isolation.patches import HUB_LIBRARIES, Patches, classes_with
from trials.training.script.isolation.private_callers import caller, is_matching_a_wildcard
from trials.training.script.isolation.redirects import Redirects, with_path

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_REPLACES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# For each audit event, these are the positions of its paths, and of the folders that they are relative to.
_CHANGE_A_FOLDER = {
    "os.mkdir": {0: 2},
    "os.rmdir": {0: 1},
    "os.remove": {0: 1},
    "os.rename": {0: 2, 1: 3},
    "os.symlink": {1: 2},
    "os.link": {1: 3},
    "shutil.rmtree": {0: 1},
}
_CHANGE_A_FILE = {"os.chmod", "os.chown", "os.utime", "os.truncate", "os.link", "sqlite3.connect"}
_OF_FILES = {"open", "os.scandir", "tempfile.mkdtemp", "tempfile.mkstemp"}.union(
    _CHANGE_A_FOLDER, _CHANGE_A_FILE
)
_START_A_PROGRAM = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"}
_USE_THE_NETWORK = {
    "socket.connect",
    "socket.sendto",
    "socket.getaddrinfo",
    "http.client.send",
    "smtplib.send",
}
# A data loader's workers hand their batches over through a socket in this folder of multiprocessing's,
# which may be older than the job.
_WORKERS_FOLDER = "/pymp-"
# These write without Python's `open`, to the path that is their second argument.
_NATIVE_WRITERS = {
    "pandas.core.frame": ("DataFrame", "to_parquet"),
    "pyarrow.parquet.core": ("ParquetWriter", "__init__"),
    "pyarrow.feather": ("", "write_feather"),
    "pyarrow.csv": ("", "write_csv"),
}

_listeners: list[Callable[[str, tuple[Any, ...]], None]] = []


class Barred(BaseException):
    """Stops a sealed script before an effect outside its job. The script's `except Exception` misses it."""


class Effects:
    def __init__(self, overlay: Overlay, redirects: Redirects, patches: Patches) -> None:
        self._overlay = overlay
        self._redirects = redirects
        self._patches = patches
        self._made: set[Path] = set()  # the folders outside the overlay that the job has made
        self.is_sealed: Callable[[], bool] = lambda: False

    def watch(self) -> None:
        """Watches until the patches are closed."""
        patches, saved = self._patches, partial(with_path, self._saved_file, 1)
        for module in (torch, torch.serialization):
            patches.wrap(module, "save", saved)
        for each in (tokenizers.Tokenizer, torch.jit.ScriptModule, torch.jit.RecursiveScriptModule):
            patches.wrap(each, "save", saved)
        patches.wrap(tokenizers.models.Model, "save", partial(with_path, self._saved_vocabulary, 1))
        patches.wrap(os.path, "realpath", self._realpath)
        patches.wrap(os, "chdir", partial(with_path, self._working_folder, 0))
        patches.for_modules(("safetensors", "pyarrow", "pandas", *HUB_LIBRARIES), self._patch_writers)
        _add_audit_hook()
        _listeners.append(self._on_event)
        patches.callback(_listeners.remove, self._on_event)

    def _patch_writers(self, module: ModuleType) -> None:
        wrap, name = self._patches.wrap, module.__name__
        for method in ("save_pretrained", *["save"] * name.startswith("sentence_transformers")):
            for each in classes_with(method, module):
                wrap(each, method, partial(with_path, self._saved, 1))
        if "serialize_file" in vars(module):
            wrap(module, "serialize_file", partial(with_path, self._saved_file, 1))
        if name in _NATIVE_WRITERS:
            owner, writer = _NATIVE_WRITERS[name]
            wrap(vars(module).get(owner, module), writer, partial(with_path, self._written, 1))

    def _saved(self, given: Any) -> Any:
        """Redirects where a model is saved, which is an output wherever it lies."""
        if isinstance(given, str | os.PathLike) and Path(given).is_absolute():
            self._redirects.add(Path(given))
        return self._redirects.applied(given)

    def _saved_file(self, given: Any) -> Any:
        return self._written(self._saved(given))

    def _saved_vocabulary(self, folder: Any) -> Any:
        """Takes the files that tokenizers may write, whose names depend on its model and on a prefix."""
        folder = self._saved(folder)
        for pattern in ("*vocab.json", "*vocab.txt", "*merges.txt", "*unigram.json"):
            for each in Path(folder).glob(pattern):
                self._on_event("open", (each, "a", os.O_WRONLY))
        return folder

    def _written(self, given: Any) -> Any:
        if not isinstance(given, str | os.PathLike):  # It is an open file, or none.
            return given
        if "://" not in str(given := self._redirects.applied(given)):
            self._on_event("open", (given, "w", _REPLACES))
        elif self.is_sealed():
            raise Barred(f"writes to {given}")
        return given

    def _working_folder(self, given: Any) -> Any:
        """Keeps relative paths private in a script that goes to a folder by its absolute path."""
        with self._redirects.suspended():
            if (path := _path(given)) is None or not path.is_dir():
                return given
            real = self._overlay.resolve(path, unfolds=True)
            if self._overlay.holds(real) or self._redirects.is_exempt(real):
                return given
            return self._overlay.resolve(self._overlay.add(real), unfolds=True)

    def _realpath(self, realpath: Callable[..., Any], filename: Any, **options: Any) -> Any:
        """Keeps `Path.resolve` from following a link to the user's file, which would then be written."""
        real = realpath(filename, **options)
        if self._redirects.is_suspended or not isinstance(real, str):
            return real
        with self._redirects.suspended():
            path = self._overlay.resolve(Path(filename))
        return str(path) if self._overlay.holds(path) else real

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & _WRITES and self._is_plain(arguments[0]):
            return
        if event in _OF_FILES:
            if not self._redirects.is_suspended:
                with self._redirects.suspended(), suppress(ValueError):  # The call reports a null byte.
                    self._on_file_event(event, arguments)
        elif event in _START_A_PROGRAM:
            if self.is_sealed():
                raise Barred("starts a program")
            self._before_program(str(arguments[:2]))
        elif event in _USE_THE_NETWORK and self.is_sealed() and _WORKERS_FOLDER not in str(arguments[1]):
            raise Barred("uses the network")

    def _is_plain(self, given: Any) -> bool:
        """Says cheaply whether a read needs no preparing, as most of a script's data does not."""
        if isinstance(given, int):
            return True
        text = os.fsdecode(given)
        # The working folder and those above it are no links.
        return not (text.endswith(".py") or ".." in text.lstrip("./") or self._redirects.may_cover(text))

    def _on_file_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        for at, folder_at in _CHANGE_A_FOLDER.get(event, {}).items():
            # Only `rmtree` usually works through a folder's descriptor, and that has its own event.
            if arguments[folder_at] in (None, -1) and (entry := _path(arguments[at])):
                self._before_entry(event, entry)
        if (path := _path("." if arguments[0] is None else arguments[0])) is None:
            return
        if event == "open" and not arguments[2] & _WRITES:
            self._before_read(path)
        elif event == "open" or event in _CHANGE_A_FILE:
            self._before_write(path, arguments[2] if event == "open" else os.O_RDWR)
        elif event == "os.scandir" and self._overlay.holds(folder := self._overlay.resolve(path)):
            if folder.is_dir() and not is_matching_a_wildcard():
                self._overlay.unfold_inside(folder)
        elif event.startswith("tempfile.") and path.parent == Path(tempfile.gettempdir()):
            for each in (path, self._overlay.resolve(path)):
                self._redirects.exempt(each)

    def _before_program(self, command: str) -> None:
        """Unfolds the folders that a command names, or else `rm -r out/*` would empty the user's."""
        with self._redirects.suspended():
            for word in set(re.findall(r"[\w./-]+", command)):
                self._overlay.resolve(Path(word), unfolds=True)

    def _before_read(self, path: Path) -> None:
        overlay = self._overlay
        if overlay.holds(path) and path.suffix == ".py":
            # Its `__file__` must be the job's own, by any way of resolving it.
            overlay.own_file(overlay.resolve(path, unfolds=True), is_read=True)
        elif overlay.holds(path) and ".." in path.parts:  # From a link, that would lead out of the view.
            overlay.resolve(Path(str(path).rpartition("/..")[0]), unfolds=True)
        elif (place := self._redirects.place(path)) and place.is_file() and place.resolve() == place:
            raise _cannot_redirect(path)  # It would get the user's file in place of the one that it wrote.

    def _before_write(self, path: Path, flags: int) -> None:
        real = self._overlay.resolve(path, unfolds=True)
        self._check(real)
        if not flags & os.O_EXCL:
            self._overlay.own_file(real, not flags & os.O_TRUNC, is_read=bool(flags & os.O_RDWR))

    def _before_entry(self, event: str, path: Path) -> None:
        """Prepares for an entry of a folder to be made, moved or removed."""
        overlay, redirects = self._overlay, self._redirects
        if event == "shutil.rmtree":  # It has yet to name the path to the system.
            # A library clears its own caches and drafts.
            is_output = path not in self._made and not is_installed(caller().co_filename)
            path = redirects.add(path) if is_output else redirects.place(path) or path
        entry = overlay.resolve(path.parent, unfolds=True) / path.name
        if event == "os.mkdir" and not overlay.holds(entry):
            if entry.exists():
                # A script may open its log there before any TrainingArguments names the folder.
                if holds_a_run(entry):
                    redirects.add(path)
                return
            self._made.add(path)
        self._check(entry)
        if event != "os.remove" and overlay.stands_in(entry):
            overlay.resolve(entry, unfolds=True)

    def _check(self, path: Path) -> None:
        redirects = self._redirects
        if redirects.place(path) or path in redirects.shadowed:
            raise _cannot_redirect(redirects.shadowed.get(path, path))
        is_allowed = self._overlay.holds(path) or redirects.is_exempt(path) or _WORKERS_FOLDER in str(path)
        if self.is_sealed() and not is_allowed:
            raise Barred(f"writes to {path}")


@cache
def _add_audit_hook() -> None:
    """Adds one hook for the life of the process, since a hook cannot be removed."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        for listener in _listeners:
            listener(event, arguments)

    sys.addaudithook(on_event)


def _path(given: Any) -> Path | None:
    return Path(os.fsdecode(given)).absolute() if isinstance(given, str | bytes | os.PathLike) else None


def _cannot_redirect(path: Path) -> InputError:
    return InputError(
        f"the script uses {path} in a way that cannot be kept apart from your own file and from the other "
        "trials. Write it by a relative path, or under the TrainingArguments' output_dir"
    )

"""Keeps a script's writes, pushes and runs inside its job."""

import itertools
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from importlib.machinery import FileFinder, NamespaceLoader
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
from filelock import FileLock, Timeout
from huggingface_hub import constants

from trials.masking.files import mask_files
from trials.snapshot import MIRROR, with_original_paths
from trials.spec import OUTPUT, TrialSpec
from trials.storage import StorageFailed, temporary_path
from trials.training.script.isolation.effects import Barred, Effects
from trials.training.script.isolation.environment import hold_variables
from trials.training.script.isolation.outputs import (
    CHECKPOINT_PATTERN,
    hard_coded_outputs,
    holds_a_run,
    names_an_output,
)
from trials.training.script.isolation.overlay import Overlay
from trials.training.script.isolation.patches import Patches
from trials.training.script.isolation.private_callers import caller
from trials.training.script.isolation.redirects import Redirects
from trials.training.script.isolation.services import ignore_mlflow, ignore_pushes
from trials.training.setup.user_script import is_library

__all__ = ["Barred", "Sandbox"]

DEFAULT_OUTPUT_DIR = "trainer_output"  # as in transformers


class Sandbox:
    """Runs a script in a private view of the config's folder. Leaving it undoes every change to the process.

    With `keeps_outputs`, the files that the script has written end up in the trial's folder.
    """

    folder: Path  # the working folder, which stands for the config's
    script: Path
    output_dir: Path  # for a TrainingArguments. It follows the latest `claim`.

    def __init__(self, spec: TrialSpec, notify: Callable[[str], None], keeps_outputs: bool) -> None:
        self._spec = spec
        self._notify = notify
        self._keeps_outputs = keeps_outputs
        self._noticed: set[str] = set()
        self._values: list[str] = []
        self._pid = os.getpid()
        inside = f"{spec.code_folder}/"
        self._mirror = inside.removesuffix(with_original_paths(inside))  # It is empty without one.

    def __enter__(self) -> "Sandbox":
        spec = self._spec
        with Patches() as stack:
            root = stack.enter_context(self._private_folder()) / MIRROR
            self._overlay = overlay = Overlay(root, Path(self._mirror or "/"))
            self.folder = overlay.resolve(overlay.place(Path(spec.code_folder).absolute()), unfolds=True)
            self.script = overlay.place(self.folder / spec.task)
            overlay.own_file(overlay.resolve(self.script, unfolds=True), is_read=True)
            self.output_dir = self.folder / DEFAULT_OUTPUT_DIR
            self._earlier_runs: dict[str, Path] = {}  # their places, by the `output_dir`
            self._claimed: set[Path] = set()
            if self._keeps_outputs:
                stack.callback(self._keep_outputs)
            stack.enter_context(chdir(self.folder))
            stack.enter_context(self._private_imports())
            patches = stack.enter_context(Patches())
            self._redirects = Redirects(overlay, patches, self._exempt())
            self._effects = Effects(overlay, self._redirects, patches)
            self._effects.watch()
            patches.wrap(os, "listdir", self._list)
            hold_variables(patches, root, self._notify_once)
            ignore_pushes(patches, self._notify_once)
            ignore_mlflow(patches, self._notify_once)
            with suppress(OSError):  # Running the script reports it.
                for path in hard_coded_outputs(self.script.read_bytes()):
                    self.own_path(path)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        if os.getpid() == self._pid:  # A process that the script has forked may unwind to here.
            self._stack.close()

    def own_value(self, name: str, value: str) -> str:
        """Returns what to give the script for one of its arguments or variables."""
        self._values.append(value)
        if (private := self._from_mirror(value)) != value:  # A script may write beside its inputs.
            return private
        if names_an_output(name) and value.startswith(("/", "~/")):
            return f"{self.own_path(value)}{'/' * value.endswith('/')}"
        return value  # A relative path is the job's own as it is.

    def own_path(self, path: str | os.PathLike[str]) -> Path:
        """Returns where to write an output. The script finds it there by the path that it gave."""
        return self._redirects.add(Path(os.path.expanduser(path)))  # noqa: PTH111

    def claim(self, folder: str | os.PathLike[str]) -> None:
        """Takes the `output_dir` that the script has given to a TrainingArguments for the job's own."""
        self.output_dir = self.own_path(folder)
        with self._redirects.suspended():
            place = self._overlay.resolve(self.output_dir, unfolds=True)
            if place in self._claimed or not self._overlay.holds(place):
                return
            self._claimed.add(place)
            if holds_a_run(place):
                self._earlier_runs[str(self.output_dir)] = place
            # An earlier run's checkpoints must be neither resumed from, nor taken for this trial's.
            for checkpoint in place.glob(CHECKPOINT_PATTERN):
                if checkpoint.is_dir() and not any(checkpoint.name in each for each in self._values):
                    remove = os.unlink if checkpoint.is_symlink() else shutil.rmtree
                    remove(checkpoint)

    def _list(self, listdir: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Lists an `output_dir` without an earlier run's files, since many scripts insist on an empty one."""
        names = listdir(*args, **kwargs)
        place = self._earlier_runs.get(str(args[0])) if args and not self._redirects.is_suspended else None
        if place is None or place == self.folder or is_library(caller().co_filename):
            return names
        with self._redirects.suspended():
            return [name for name in names if not self._overlay.stands_in(place / name)]

    @contextmanager
    def sealed(self, when: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Raises `Barred` in place of a write elsewhere, a network connection or a new program."""
        before, self._effects.is_sealed = self._effects.is_sealed, when
        try:
            yield
        finally:
            self._effects.is_sealed = before

    def _from_mirror(self, text: str) -> str:
        return text.replace(f"{self._mirror}/", f"{self._overlay.root}/") if self._mirror else text

    def _notify_once(self, text: str) -> None:
        if text not in self._noticed and os.getpid() == self._pid:
            self._noticed.add(text)
            self._notify(text)

    @contextmanager
    def _private_folder(self) -> Iterator[Path]:
        """Takes the node's first free folder, because `datasets` makes a cache for each path of a file."""
        with ExitStack() as stack:
            node = Path(self._mirror).parent if self._mirror else stack.enter_context(TemporaryDirectory())
            for number in itertools.count():
                # With this name its paths count as a mirror's, and saved configs get the user's own back.
                folder = Path(node).resolve() / f"sweep-{number:016x}"
                with suppress(Timeout):
                    stack.enter_context(FileLock(folder.with_suffix(".lock"), blocking=False))
                    break
            shutil.rmtree(folder, ignore_errors=True)  # A killed job has left its files.
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder

    @contextmanager
    def _private_imports(self) -> Iterator[None]:
        """Imports the user's modules from the overlay, so that what they write beside them is private."""
        hooks, overlay = list(sys.path_hooks), self._overlay

        def private_finder(entry: str) -> Any:
            for hook in hooks:
                with suppress(ImportError):
                    finder = hook(entry)
                    if isinstance(finder, FileFinder):
                        finder.path = self._from_mirror(finder.path)
                    return finder
            raise ImportError

        sys.path_hooks.insert(0, private_finder)
        sys.path_importer_cache.clear()
        try:
            yield
        finally:
            sys.path_hooks.remove(private_finder)
            sys.path_importer_cache.clear()
            for name in [name for name, each in list(sys.modules.items()) if _lies_in(overlay.root, each)]:
                del sys.modules[name]

    def _exempt(self) -> set[Path]:
        """Returns the folders that stay where they are: the sweep's, Python's, caches and devices."""
        spec = self._spec
        folders: list[Any] = [
            *(spec.directory, self._overlay.root.parents[1], "/dev", "/proc"),
            *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),  # They may lie inside an output.
            *(constants.HF_HOME, constants.HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE),
            os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),  # noqa: PTH111
        ]
        paths = [Path(each) for each in folders if Path(each).is_absolute()]
        return {*paths, *map(Path.resolve, paths)}

    def _keep_outputs(self) -> None:
        folder, storage = Path(self._spec.directory, OUTPUT), self._spec.storage
        try:
            storage.discard(folder)
            for path in list(self._overlay.written()):
                base = self.folder if path.is_relative_to(self.folder) else self._overlay.root
                kept = temporary_path(folder) / path.relative_to(base)
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, kept)
            if temporary_path(folder).exists():
                mask_files(temporary_path(folder))
                storage.publish(temporary_path(folder), folder)
        except OSError as error:
            raise StorageFailed(f"cannot keep the script's files in {folder}: {error}") from error


def _lies_in(folder: Path, module: Any) -> bool:
    if (spec := getattr(module, "__dict__", {}).get("__spec__")) is None:
        return False
    places = spec.submodule_search_locations if isinstance(spec.loader, NamespaceLoader) else [spec.origin]
    return any(str(place).startswith(f"{folder}/") for place in places)

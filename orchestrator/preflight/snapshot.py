"""Takes a sweep's snapshot of its code, its local base models and a custom Trainer's files."""

import hashlib
import heapq
import math
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from trials.data.readers import shards
from trials.errors import SettingError
from trials.snapshot import COPIES, DATASETS_CACHE, Manifest, Stamp, hash_file, under

# The smallest files are copied first, until these limits are reached.
MAX_NAMED_BYTES = 512 * 10**6
MAX_UNNAMED_BYTES = 64 * 10**6
MAX_COPIES = 10_000
MAX_ENTRIES = 20_000  # The config's folder may be a home folder, so the search for code is bounded.
MAX_SHIPPED_GB = 2  # of the config's folder, for nodes that cannot see it
DIGITS = 16
_NO_INPUT = re.compile(rf"\..*|__pycache__|{DATASETS_CACHE.pattern}")
_NO_CODE = re.compile(
    r"\..*|__pycache__|node_modules|mlruns|mlflow-artifacts|mlflow\.db.*|sweep-[0-9a-f]{16}"
)
_MARKS_NO_CODE = {"pyvenv.cfg", "conda-meta", "ledger.jsonl"}  # an environment, or a sweep's folder


class Snapshot:
    """Collects files, copies the small ones to `directory`, and notes the state of the others."""

    def __init__(self, directory: Path, outputs: Collection[Path]) -> None:
        self.directory = directory
        self.manifest = Manifest(time.time_ns())
        self._outputs = {str(each.resolve()) for each in (*outputs, directory)} | {"/proc", "/sys", "/dev"}
        self.whole_folders: list[Path] = []  # the code folders whose other files a script may read too
        self._folders: set[str] = set()
        self._named: dict[str, dict[str, str]] = {}  # by input: each file's real path by its name inside
        self._modules: dict[str, str] = {}  # each module's real path by its name under its root

    def add_input(self, text: str) -> None:
        """Adds a file, a folder or a glob that the config names."""
        if text not in self._named:
            base = shards.fixed_part(text)
            self._folders.add(self._real(base if base.is_dir() else base.parent))
            found = (
                self._files_in(self._real(each), each.relative_to(base)) for each in shards.matches(text)
            )
            self._named[text] = {name: path for files in found for name, path in files}
            self.manifest.inputs.append(text)

    def add_code(self, root: Path, only_python: bool, max_entries: float = MAX_ENTRIES) -> None:
        """Adds a folder of code, beginning with the subfolders that lie nearest to Python files."""
        if str(root) not in self.manifest.import_roots:
            self.manifest.import_roots.append(str(root))
        if not only_python and root not in self.whole_folders:
            self.whole_folders.append(root)
        number = self.manifest.import_roots.index(str(root))
        queue, seen = [(0, 0, self._real(root), Path())], set()
        while queue and max_entries > 0:
            distance, depth, folder, inside = heapq.heappop(queue)
            if folder in seen:
                continue
            seen.add(folder)
            names = _names_in(folder)
            has_code = any(name.endswith(".py") for name in names)
            if depth and (_MARKS_NO_CODE.intersection(names) or not (has_code or len(names) < max_entries)):
                continue
            max_entries -= len(names)
            self._folders.add(folder)
            for name in names:
                path = Path(folder, name)
                if _NO_CODE.fullmatch(name) or not os.access(path, os.R_OK) or self._is_output(path):
                    continue
                if path.is_dir():
                    if not Path(folder).is_relative_to(path.resolve()):  # A link may lead up and out.
                        further = 0 if has_code else distance + 1
                        heapq.heappush(queue, (further, depth + 1, self._followed(path), inside / name))
                elif path.is_file() and (name.endswith(".py") or not only_python):
                    real = self._add_file(self._followed(path))
                    if name.endswith(".py"):
                        self._modules.setdefault(f"{number}/{inside / name}", real)

    def add_script(self, script: Path) -> None:
        """Adds a script that the search for code may pass over, as it does a hidden one."""
        if (real := self._add_file(self._real(script))) not in self._modules.values():
            self._modules[script.name] = real

    def take(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir(parents=True)
        named, modules = self._named_files(self._named), set(self._modules.values())
        self._copy(modules)
        self._copy(self._smallest(named - modules, MAX_NAMED_BYTES))
        self._copy(self._smallest(self.manifest.files.keys() - named - modules, MAX_UNNAMED_BYTES))
        copied = set(self.manifest.copied)
        with ThreadPoolExecutor() as pool:
            hashes = pool.map(hash_file, [self._copy_of(path) if path in copied else path for path in named])
            self.manifest.hashes = dict(zip(named, hashes, strict=True))
        self._write()

    def complete(self, inputs: Iterable[str], code_folders: Iterable[Path]) -> None:
        """Copies the large files too, for nodes that cannot see them."""
        wanted = self._named_files(inputs)
        for code_folder in code_folders:
            self.add_code(code_folder, only_python=False, max_entries=math.inf)
            unnamed = self.manifest.files.keys() - self.manifest.hashes.keys()
            if sum(self.manifest.files[path].size for path in unnamed) > MAX_SHIPPED_GB * 10**9:
                raise SettingError(
                    "task",
                    f"other nodes cannot see {code_folder}, and it holds over {MAX_SHIPPED_GB} GB. "
                    "Give the config and the script a folder of their own, and name the data in data.files",
                )
            wanted |= unnamed
        missing = wanted.difference(self.manifest.copied)
        self._copy(missing)
        for path in missing & self.manifest.hashes.keys():
            if hash_file(self._copy_of(path)) != self.manifest.hashes[path]:
                raise SettingError("storage", f"{path} changed while it was copied there. Run this again")
        self._write()

    def fingerprint(self, text: str, top_level_only: bool = False) -> str:
        """Hashes the contents of an input, and their names inside it."""
        files = {name: self.manifest.hashes[path] for name, path in self._named[text].items()}
        if "." in files:
            return files["."][:DIGITS]
        if top_level_only:  # The format that did so also counted the caches of `datasets`.
            files = {name: each for name, each in files.items() if "/" not in name}
            caches = (each for each in Path(text).glob("cache-*.arrow") if each.name not in files)
            files |= {each.name: hash_file(each) for each in caches}
        return _combined(files)

    def code_hash(self) -> str:
        return _combined({name: hash_file(self._copy_of(path)) for name, path in self._modules.items()})

    def modules(self) -> set[str]:
        return set(self._modules.values())

    def uncopied(self) -> dict[str, Stamp]:
        """Returns the files of the config's folder that are neither copied nor named by the config."""
        covered = {*self.manifest.copied, *self.manifest.hashes}
        return {path: stamp for path, stamp in self.manifest.files.items() if path not in covered}

    def _files_in(self, path: str, name: Path, above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
        if Path(path).is_file():
            yield str(name), self._add_file(path)
        elif Path(path).is_dir() and path not in above:
            self._folders.add(path)
            for entry in (Path(path, each) for each in _names_in(path)):  # A volume's lost+found is root's.
                if not _NO_INPUT.fullmatch(entry.name) and not self._is_output(entry):
                    yield from self._files_in(self._followed(entry), name / entry.name, (*above, path))

    def _is_output(self, path: Path) -> bool:
        return str(path.resolve() if path.is_symlink() else path) in self._outputs

    def _real(self, path: Path) -> str:
        real = path.anchor
        for part in path.parts[1:]:
            real = self._followed(Path(real, part))
        return real

    def _followed(self, path: Path) -> str:
        """Notes where a link leads now, so that trials do not follow it elsewhere later."""
        if not path.is_symlink() or not path.exists():
            return str(path)
        return self.manifest.links.setdefault(str(path), str(path.resolve()))

    def _add_file(self, path: str) -> str:
        self.manifest.files.setdefault(path, Stamp.of(path) or Stamp(0, 0, 0))
        return path

    def _named_files(self, inputs: Iterable[str]) -> set[str]:
        return {path for text in inputs for path in self._named[text].values()}

    def _smallest(self, paths: Iterable[str], max_bytes: int) -> Iterator[str]:
        for size, path in sorted((self.manifest.files[path].size, path) for path in paths)[:MAX_COPIES]:
            if (max_bytes := max_bytes - size) >= 0:
                yield path

    def _copy_of(self, path: str) -> Path:
        return under(self.directory / COPIES, path)

    def _copy(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._copy_of(path).parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copy(path, self._copy_of(path))
            except FileNotFoundError:
                if path in self._modules.values() or any(
                    path in each.values() for each in self._named.values()
                ):
                    raise
                del self.manifest.files[path]  # It was another program's temporary file.
            else:
                self.manifest.copied.append(path)

    def _write(self) -> None:
        manifest = self.manifest
        entries = {*manifest.files, *manifest.links, *manifest.links.values(), *self._folders}
        parents = {os.path.dirname(path) for path in entries}  # noqa: PTH120
        folders = self._folders | {str(each) for path in parents for each in (path, *Path(path).parents)}
        beside = {str(Path(folder, name)) for folder in folders for name in _names_in(folder)}
        # Bytecode of an edited module must not stand in for the snapshot's.
        others = beside - folders - manifest.files.keys() - manifest.links.keys()
        manifest.neighbours = [path for path in others if not path.endswith("/__pycache__")]
        manifest.folders = sorted(folders)
        manifest.write(self.directory)


def _names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(folder))  # noqa: PTH208
    return []


def _combined(hashes: dict[str, str]) -> str:
    parts = (os.fsencode(name) + bytes.fromhex(each) for name, each in sorted(hashes.items()))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:DIGITS]

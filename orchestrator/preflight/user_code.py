"""Finds the folders that the user's code is imported from, and the git commit of that code."""

import ast
import importlib.util
import os
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from itertools import islice
from pathlib import Path

from orchestrator.own_packages import NAMES
from trials.importing import is_installed

MAX_FILES_READ = 300  # for their imports


def import_roots(module_names: Iterable[str]) -> list[Path]:
    """Returns the folders from which these modules were imported, unless they are installed libraries."""
    roots = set()
    for name in module_names:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).is_absolute() and not is_installed(file):
            place = Path(file).parent if Path(file).stem == "__init__" else Path(file).with_suffix("")
            if (parts := tuple(name.split("."))) == place.parts[-len(parts) :]:
                roots.add(place.parents[len(parts) - 1])
    return sorted(roots)


def script_import_roots(script: Path) -> list[Path]:
    """Returns the folders that a script and its modules would import from. It runs none of them."""
    return _follow_imports(script)[0]


def script_imports(script: Path) -> list[tuple[Path, str]]:
    """Returns each module that a script and its own modules import, with the file that does."""
    return _follow_imports(script)[1]


def _follow_imports(script: Path) -> tuple[list[Path], list[tuple[Path, str]]]:
    folders = list(dict.fromkeys([script.parent, script.resolve().parent]))
    above: list[Path] = []
    imports: list[tuple[Path, str]] = []
    files, seen = [script], set(NAMES)
    for file in islice(files, MAX_FILES_READ):  # It grows by the modules that are found.
        with suppress(OSError, SyntaxError, ValueError, RecursionError):
            source = file.read_bytes()
            if b"sys.path" in source:  # The usual line adds the project's folder, or its src.
                above += [each for outer in file.parents[1:3] for each in (outer, outer / "src")]
            modules = list(_imported_names(source))
            imports += [(file, module) for module in modules]
            for name in sorted({module.partition(".")[0] for module in modules} - seen):
                seen.add(name)
                spec = _find(name, folders) or _find_installed(name) or _find(name, above)
                if spec is None:
                    continue
                is_package = spec.submodule_search_locations is not None
                place = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
                if place.is_absolute() and not is_installed(str(place)):
                    folders += [] if place.parent in folders else [place.parent]
                    files += islice(place.rglob("*.py"), MAX_FILES_READ) if is_package else [place]
    return folders, imports


def _imported_names(source: bytes) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _find(name: str, folders: list[Path]) -> ModuleSpec | None:
    """Passes over a folder without code, such as `datasets` with a project's data."""
    spec = PathFinder.find_spec(name, list(map(str, folders)))
    places = map(Path, spec.submodule_search_locations or ()) if spec else ()
    return spec if spec and (spec.origin or any(any(each.glob("*.py")) for each in places)) else None


def _find_installed(name: str) -> ModuleSpec | None:
    """Also finds an editable install, and a module on PYTHONPATH."""
    with suppress(ValueError, ImportError):
        return spec if (spec := importlib.util.find_spec(name)) and spec.origin else None
    return None


def git_commit(folder: Path, modules: Collection[str]) -> str | None:
    """Returns the folder's commit, marked as dirty if a tracked file or one of `modules` differs from it."""

    def git(*arguments: str) -> list[str]:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        return os.fsdecode(output).rstrip("\0\n").split("\0" if "-z" in arguments else "\n")

    try:
        top, commit = git("rev-parse", "--show-toplevel", "HEAD")
        tracked = {
            f"{top}/{name}" for name in git("ls-files", "-z", "--recurse-submodules", "--full-name", top)
        }
        is_edited = any(git("status", "-z", "--untracked-files=no"))
    except (OSError, subprocess.CalledProcessError):  # There is no git, no repository or no commit.
        return None
    is_untracked = any(path.startswith(f"{top}/") and path not in tracked for path in modules)
    return f"{commit} (dirty)" if is_edited or is_untracked else commit

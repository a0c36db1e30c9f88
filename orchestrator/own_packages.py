"""Keeps a user's `trials.py`, or a folder of that name, from standing in for this project's package.

It runs before that package is imported, so it imports nothing of this project.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, chdir, nullcontext
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path

NAMES = ("trials", "orchestrator")
ROOT = Path(__file__).parents[1]


def look_alike(folders: Iterable[str | Path], names: Iterable[str] = NAMES) -> Path | None:
    """Returns what an import from these folders would take for one of the two packages. It runs nothing."""
    if not (ROOT / "trials" / "__init__.py").exists():  # Ray unpacks each of a job's `py_modules` apart.
        return None
    ahead = list(takewhile(lambda each: each != ROOT.resolve(), (Path(each).resolve() for each in folders)))
    for name in names:
        if spec := PathFinder.find_spec(name, list(map(str, ahead))):
            return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    return None


def own_first(import_path: list[str]) -> list[str]:
    """Returns an import path on which this project's packages win."""
    return [str(ROOT), *import_path] if look_alike(import_path) else import_path


def put_own_first() -> None:
    """Changes the import path of this process and of those that it starts."""
    sys.path[:] = own_first(sys.path)
    if variable := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join(own_first(variable.split(os.pathsep)))


def import_trials() -> None:
    """Imports the workers' package into a process whose import path is not ours to change."""
    before = list(sys.path)
    sys.path[:] = own_first(before)
    try:
        import trials
    finally:
        sys.path[:] = before
    place = Path(trials.__file__ or next(iter(trials.__path__)))
    if not place.with_name("spec.py").exists() or place.name != "__init__.py":
        problem = f"{place} is imported as `trials`, which is the name of a package that orchestrator needs"
        raise ImportError(f"{problem}. Rename it, and start Python again")


def safe_working_folder() -> AbstractContextManager[object]:
    """Use it around `ray.init`, which puts the working folder first on each worker's import path."""
    return chdir(ROOT) if look_alike([""]) else nullcontext()

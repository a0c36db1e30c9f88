"""Finds the folders that the user's code is imported from, and the git commit of that code."""

import os
import subprocess
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from trials.importing import is_installed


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

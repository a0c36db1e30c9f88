"""Resolves the paths in a config, which start at the config's folder."""

import os
import warnings
from pathlib import Path

from trials.data.readers.shards import WILDCARD, matches
from trials.errors import suggestion

MAX_SCRIPT_BYTES = 5_000_000


def absolute_path(text: str, folder: Path) -> Path:
    # Links are kept, since a link's target may lack the extension that tells the file's format.
    # Path.expanduser would raise for a name such as ~old.csv.
    return Path(os.path.normpath(folder / os.path.expanduser(text)))  # noqa: PTH111


def existing_path(text: str, folder: Path) -> str:
    path = absolute_path(text, folder)
    if not path.exists():
        neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggestion(path.name, neighbours)
        raise ValueError(f"{path} does not exist" + (f". {hint}" if hint.endswith("?") else ""))
    return str(path)


def path_or_glob(text: str, folder: Path) -> str:
    """Returns a file, a folder or a glob that matches something, made absolute."""
    path = str(absolute_path(text, folder))
    if not WILDCARD.search(text):
        return existing_path(text, folder)
    if not matches(path):
        raise ValueError(f"nothing matches {path}")
    return path


def script_path(text: str, folder: Path) -> str:
    """Returns a script's path from the folder. Raises ValueError if Python could not start it."""
    if text.startswith(("python ", "python3 ")) and not absolute_path(text, folder).exists():
        raise ValueError(f"got {text!r}, but it must be the script's path alone, as in train.py")
    path = Path(existing_path(text, folder))
    if not path.is_file():
        raise ValueError(f"{path} is not a file. Name the script that trains")
    if (size := path.stat().st_size) > MAX_SCRIPT_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, over the limit of {MAX_SCRIPT_BYTES:,} for a script")
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        place = f"{path}:{error.lineno}" if error.lineno else path
        raise ValueError(f"{place} is not valid Python: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{path} is not valid Python: {error}") from None
    return os.path.relpath(path, folder)


def hub_name_or_path(text: str, folder: Path) -> str:
    """Returns a local folder as an absolute path, and a name on the Hub as it is."""
    looks_like_path = text.startswith((".", "/", "~")) or text.endswith("/") or text.count("/") > 1
    if looks_like_path or absolute_path(text, folder).is_dir():
        return existing_path(text, folder)
    return text

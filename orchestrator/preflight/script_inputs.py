"""Finds the files and folders that a script's arguments and variables name."""

import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.config.paths import absolute_path
from orchestrator.config.uris import is_script_secret
from trials.data.readers import shards
from trials.script_values import script_values
from trials.training.script.isolation.outputs import names_an_output

_SCRATCH_NAME = re.compile(
    r"(?i:cache|(^|[._-])(te?mp|scratch)[_-]?(dir|folder|path|root)?$)|^(HF|TORCH|CUDA|XDG|JAVA)_\w*HOME$"
    r"|^(PATH|PYTHONPATH|LD_\w+)$"
)
_CACHE_FOLDER = re.compile(r"(?i:cache([_-]?dir)?$)|^HF_HOME$")
# A plain run leaves such a file or folder behind, as `report_to: wandb` does.
_LOG_NAME = re.compile(r"(^|[._-])(log[_-]?(file|path|with)|logger|report[_-]to|run[_-]name)$", re.IGNORECASE)
_SYSTEM = ("/dev", "/proc", "/sys")

Script = Mapping[str, Any]


def input_paths(scripts: Iterable[Script], folder: Path, holders: Collection[Path]) -> list[str]:
    """Returns the absolute paths and globs of the inputs, in an order that only their own texts decide.

    A folder that holds one of `holders`, such as the sweep's own output, is no input.
    """
    held = [each.resolve() for each in (*holders, folder, Path(tempfile.gettempdir()))]
    held.append(absolute_path("~", folder).resolve())
    found = []
    pairs = {(os.path.normpath(text), name, text) for script in scripts for name, text in _texts(script)}
    for _, name, text in sorted(pairs):
        is_written = names_an_output(name) or _SCRATCH_NAME.search(name) or _LOG_NAME.search(name)
        if not (is_written or is_script_secret(name, text)):
            with suppress(OSError, ValueError):  # A prompt may be too long for a path.
                if _is_input(path := absolute_path(text, folder), held):
                    found.append(str(path))
    return list(dict.fromkeys(found))


def output_folders(scripts: Iterable[Script], folder: Path) -> list[Path]:
    """Returns the folders with the script's results and caches, which a snapshot leaves out."""
    texts = (pair for script in scripts for pair in _texts(script))
    named = {text for name, text in texts if names_an_output(name) or _CACHE_FOLDER.search(name)}
    paths = (absolute_path(text, folder) for text in named)
    return [path for path in paths if os.path.isdir(path) and not any(path.glob("*.py"))]  # noqa: PTH112


def _texts(script: Script) -> Iterator[tuple[str, str]]:
    # A folder may have a number for its name.
    return ((name, str(value)) for name, value in script_values(script) if type(value) in (str, int))


def _is_input(path: Path, held: Collection[Path]) -> bool:
    def is_apart(each: Path) -> bool:
        real = each.resolve()
        is_special = each.name == ".cache" or any(map(real.is_relative_to, _SYSTEM))
        return not is_special and not any(other.is_relative_to(real) for other in held)

    if path.exists():  # A trial may have made an empty folder, which must not stop a resume.
        return (path.is_file() or (path.is_dir() and any(path.iterdir()))) and is_apart(path)
    if "*" not in str(path):
        return False
    # A lone * may be a pattern for anything, but *.csv names files in any folder.
    root = shards.fixed_part(str(path))
    is_narrow = is_apart(root) or (root == path.parent and path.suffix[1:].isalnum())
    return is_narrow and bool(shards.matches(str(path)))

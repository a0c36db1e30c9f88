"""Finds the user's own functions and classes by name."""

import importlib
import sys
import sysconfig
from pathlib import Path
from typing import Any

from trials.errors import InputError, suggestion

_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"


def is_installed(path: str) -> bool:
    """Returns whether a file belongs to Python or to an installed library."""
    return path.startswith(_STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path


def import_object(reference: str, folder: str) -> Any:
    """Imports `module:name` or `module.name`, looking in `folder` first."""
    module_name, _, name = reference.rpartition(":" if ":" in reference else ".")
    if not module_name or not name:
        raise InputError(f"{reference!r} is not an import path. Write it as module:name")
    package, own = module_name.partition(".")[0], Path(__file__).resolve().parents[1]
    if package in ("trials", "orchestrator") and Path(folder).resolve() != own:
        for path in filter(Path.exists, (Path(folder, f"{package}.py"), Path(folder, package))):
            raise InputError(f"a sweep needs the name {package} for its own package. Rename {path}")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise InputError(f"no module named {module_name}. Put it in {folder}, or install it") from error
        raise InputError(f"importing {module_name} failed: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        offered = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{module_name} has no {name}. {suggestion(name, offered)}")
    return getattr(module, name)

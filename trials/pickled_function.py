"""Loads a function that was given to `run_sweep` as the task."""

import functools
import pickle
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

SUFFIX = ".pickle"


def load(module_file: str) -> Any:
    """Returns the function that lies beside the module which stands for it."""
    with Path(module_file).with_suffix(SUFFIX).open("rb") as file:
        unpickler = pickle.Unpickler(file)
        function, definitions = unpickler.load(), unpickler.load()
    # `torch.save` and data loaders use plain pickle, which looks a notebook's class up by its name.
    for each in definitions:
        if each.__module__ and each.__qualname__.isidentifier():
            module = sys.modules.get(each.__module__)
            if module is None and "." not in each.__module__:
                module = sys.modules[each.__module__] = ModuleType(each.__module__)
            if module is not None:
                vars(module).setdefault(each.__qualname__, each)
    return function


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    """Gives an unpickled function the `functools.cache` or `lru_cache` that it had."""
    return functools.lru_cache(**parameters)(function)

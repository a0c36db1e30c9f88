"""Gives a script the trial's values in `wandb.config`, as a W&B agent would, while W&B is turned off."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partialmethod, wraps
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from trials.batching.patching import replaced
from trials.training.script.command_line import flattened
from trials.training.script.isolation.patches import Patches

_PATH_VARIABLE = "WANDB_SWEEP_PARAM_PATH"


@contextmanager
def wandb_config(values: dict[str, Any], folder: Path, on_read: Callable[[str], None]) -> Iterator[None]:
    """Puts `values` over the defaults that the script gives to `wandb.init`, and locks them.

    `on_read` gets the dotted name of each value that the script reads. `folder` gets the file that W&B reads.
    """
    path = folder.absolute() / "wandb-sweep.yaml"
    folder.mkdir(parents=True, exist_ok=True)
    yaml = YAML(typ="safe", pure=True)
    yaml.version, yaml.allow_unicode = (1, 1), False  # In W&B's YAML, 1e-05 is text and `no` is false.
    yaml.dump({name: {"value": value} for name, value in values.items()}, path)
    with Patches() as stack:
        if (before := os.environ.get(_PATH_VARIABLE)) is None:
            stack.callback(os.environ.pop, _PATH_VARIABLE, None)
        else:
            stack.callback(os.environ.update, {_PATH_VARIABLE: before})
        os.environ[_PATH_VARIABLE] = str(path)
        stack.for_modules(["wandb"], _SweepValues(values, on_read, stack).install)
        yield


class _SweepValues:
    """Adds what a disabled run leaves out: it locks no value, and replaces nested defaults as a whole."""

    def __init__(self, values: dict[str, Any], on_read: Callable[[str], None], stack: ExitStack) -> None:
        self._values, self._dotted = values, flattened(values)
        self._on_read, self._stack = on_read, stack
        self._is_counting = True

    def install(self, wandb: Any) -> None:
        # The folder of W&B's logs has this name too, and imports as empty.
        if wandb.__name__ != "wandb" or not hasattr(wandb, "Config"):
            return
        config_class = wandb.Config
        init, getitem, get = wandb.init, config_class.__getitem__, config_class.get
        items, as_text = config_class.items, config_class.__repr__

        @wraps(init)
        def init_with_values(*args: Any, **kwargs: Any) -> Any:
            # A disabled run would refuse a value that differs from the one in config-defaults.yaml.
            update = partialmethod(config_class.update, allow_val_change=True)
            with replaced(self, "_is_counting", False), replaced(config_class, "update", update):
                run = init(*args, **kwargs)
                self._lock(run.config, wandb.helper.parse_config(kwargs.get("config") or {}))
            return run

        def read(config: Any, name: str) -> Any:
            self._count(name)
            is_dotted = name in self._dotted and name not in config
            return deepcopy(self._dotted[name]) if is_dotted else getitem(config, name)

        def read_or_default(config: Any, name: str, *default: Any) -> Any:
            return (
                read(config, name) if name in config or name in self._dotted else get(config, name, *default)
            )

        def read_all(config: Any) -> Any:
            return [(name, read(config, name)) for name, _ in items(config)]

        def printed(config: Any) -> str:
            with replaced(self, "_is_counting", False):
                return as_text(config)

        self._stack.enter_context(replaced(wandb, "init", init_with_values))
        methods = {"__getitem__": read, "get": read_or_default, "items": read_all, "__repr__": printed}
        for name, method in methods.items():
            self._stack.enter_context(replaced(config_class, name, method))

    def _lock(self, config: Any, defaults: Mapping[str, Any]) -> None:
        locked = {name: _merged(defaults.get(name), value) for name, value in self._values.items()}
        # To W&B a name with dots is one key, which a config can only write as nested.
        locked |= {name: value for name, value in self._dotted.items() if "." in name and name in config}
        config.update(locked)
        config.update_locked(locked, user="sweep")

    def _count(self, key: str) -> None:
        for name in self._dotted if self._is_counting else ():
            if f"{name}.".startswith(f"{key}."):
                self._on_read(name)


def _merged(default: Any, value: Any) -> Any:
    if not (isinstance(default, dict) and isinstance(value, dict)):
        return deepcopy(value)
    return default | {name: _merged(default.get(name), item) for name, item in value.items()}

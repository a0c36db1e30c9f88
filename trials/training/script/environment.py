"""Gives a script its environment variables, and finds out which of them it reads."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trials.batching.patching import replaced
from trials.training.script.isolation.environment import is_read_by_libraries
from trials.training.script.isolation.private_callers import caller
from trials.training.setup.user_script import is_library


class _Listed(str):
    """Is a name that came from listing the environment, as a library does to copy it."""


class Environment:
    def __init__(self, variables: Mapping[str, Any], own_value: Callable[[str, str], str]) -> None:
        self.texts = {
            name: value and own_value(name, value) if isinstance(value, str | None) else json.dumps(value)
            for name, value in variables.items()
        }
        self.read = set(filter(is_read_by_libraries, variables))
        self._copied: set[str] = set()

    def named_in(self, code: str) -> set[str]:
        return {name for name in self.texts if re.search(rf"\b{re.escape(name)}\b", code, re.IGNORECASE)}

    def read_by(self, code: str) -> set[str]:
        """Adds the variables that the code may have taken from a copy of the environment."""
        return self.read | (self._copied & self.named_in(code))

    @contextmanager
    def installed(self, refuse: Callable[[str], Any]) -> Iterator[None]:
        """The sandbox puts the variables back afterwards."""
        kind = type(os.environ)
        get, put, names = kind.__getitem__, kind.__setitem__, kind.__iter__

        def tracked_get(environment: Any, name: Any) -> Any:
            if name in self.texts:
                is_copied = isinstance(name, _Listed) and is_library(caller().co_filename)
                (self._copied if is_copied else self.read).add(str(name))
            return get(environment, name)

        def marked_names(environment: Any) -> Iterator[Any]:
            return (_Listed(name) if name in self.texts else name for name in names(environment))

        def checked_put(environment: Any, name: Any, text: Any) -> None:
            # A script that has read the value first may derive another from it.
            if name in self.texts.keys() - self.read and text != self.texts[name]:
                refuse(f"script.env.{name}: the script sets this variable itself. Remove that key")
            put(environment, name, text)

        for name, text in self.texts.items():
            if text is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = text
        with (
            replaced(kind, "__getitem__", tracked_get),
            replaced(kind, "__setitem__", checked_put),
            replaced(kind, "__iter__", marked_names),
        ):
            yield

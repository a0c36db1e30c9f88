"""Wraps the functions of libraries for a while, also of those that a script has yet to import."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# These libraries have classes that save themselves and push themselves to the Hub.
HUB_LIBRARIES = ("transformers", "datasets", "peft", "trl", "sentence_transformers", "huggingface_hub")


class Patches(ExitStack):
    """Undoes its changes when it is closed."""

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Has `wrapper` called in place of a function of a module or a class, with that function first."""
        before, original, is_active = vars(owner).get(name), getattr(owner, name), True

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

        def undo() -> None:
            nonlocal is_active
            is_active = False  # A module may have imported it by name.
            if before is None:  # It was inherited.
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        if isinstance(owner, ModuleType):  # Pickling looks a function up by these names.
            wrapped.__module__, wrapped.__qualname__ = owner.__name__, name
        setattr(
            owner, name, staticmethod(wrapped) if isinstance(before, staticmethod | classmethod) else wrapped
        )
        self.callback(undo)

    def for_modules(self, packages: Collection[str], patch: Callable[[ModuleType], None]) -> None:
        """Calls `patch` with each module of these packages, now or as soon as it is imported."""
        for name, module in list(sys.modules.items()):
            if module is not None and name.partition(".")[0] in packages:
                patch(module)
        finder: Any = _AfterImport(packages, patch)
        sys.meta_path.insert(0, finder)
        self.callback(sys.meta_path.remove, finder)


def classes_with(method: str, module: ModuleType) -> Iterator[type]:
    """Yields the classes that a module defines with a method of their own by that name."""
    for each in list(vars(module).values()):
        if issubclass(type(each), type) and method in vars(each) and each.__module__ == module.__name__:
            yield each


class _AfterImport:
    def __init__(self, packages: Collection[str], patch: Callable[[ModuleType], None]) -> None:
        self._packages = packages
        self._patch = patch

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._packages:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path and module.__name__ == name:
                self._patch(module)

        loader.exec_module = execute_and_patch
        return spec

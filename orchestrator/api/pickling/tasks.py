"""Names a function that is given as the task, and pickles it if other processes cannot import it."""

import dataclasses
import io
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import cloudpickle

from orchestrator.api.errors import ConfigError
from orchestrator.api.pickling.fingerprint import CACHED_FUNCTION, captured, fingerprint, is_plain_tensor
from orchestrator.api.pickling.source import source_of
from orchestrator.sweep.function_task import MODULE, FunctionTask
from trials.pickled_function import cached

_REGISTRY_LOCK = threading.RLock()  # cloudpickle keeps one list of modules for the whole process.


def task_name(function: Callable[..., Any]) -> str:
    """Returns the `module:function` by which the trials find the function."""
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is function and _is_importable(module):
        return f"{module}:{name}"
    return f"{MODULE}:{name if name.isidentifier() else 'build'}"


def function_task(function: Callable[..., Any]) -> FunctionTask:
    module, _, name = task_name(function).partition(":")
    if module != MODULE:
        return FunctionTask(name)
    with _pickler() as pickler:
        try:
            pickler.dump(function)
        except Exception as error:
            names = " uses ".join([name, *_path_to_failure(function, set())])
            raise ConfigError(
                f"task: the function cannot be sent to the trials: {names}, which cannot be pickled "
                f"({type(error).__name__}: {error}). Make such an object inside the function"
            ) from error
        definitions = list(pickler.definitions.values())
        pickler.dump(definitions)
    hashed = fingerprint(function, pickler.definitions)
    return FunctionTask(name, pickler.file.getvalue(), hashed, source_of(definitions, function))


def _is_importable(module: str) -> bool:
    """Says whether a new process would find this very module. It would not find one of Airflow's DAGs."""
    top = module.partition(".")[0]
    if top == "__main__" or (loaded := getattr(sys.modules.get(top), "__spec__", None)) is None:
        return False
    found = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    return found is not None and found.origin == loaded.origin


class _Pickler(cloudpickle.Pickler):
    """Notes the functions and classes that it pickles whole, as it does those of any unimportable module."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.definitions: dict[int, Any] = {}
        self.registered: list[Any] = []
        self._modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._storages: dict[tuple[Any, ...], Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:  # A copy would pass for each field's default and its factory.
            return getattr, (dataclasses, "MISSING")
        if type(value) is CACHED_FUNCTION and not _is_importable(value.__module__):  # It would go by name.
            return cached, (value.__wrapped__, value.cache_parameters())
        if is_plain_tensor(value) and not vars(value):
            return self._reduce_tensor(value)
        is_definition = isinstance(value, FunctionType | type) and value.__module__ != "builtins"
        if is_definition and (name := value.__module__) in sys.modules and name not in self._modules:
            self._modules.add(name)
            if not _is_importable(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.registered.append(sys.modules[name])
        reduced = super().reducer_override(value)
        if is_definition and reduced is not NotImplemented:
            self.definitions[id(value)] = value
        return reduced

    def _reduce_tensor(self, tensor: Any) -> Any:
        """Pickles a storage once. Each row of a tensor is a view, and would bring a copy of all the rows."""
        rebuild, (storage, *others) = tensor.__reduce_ex__(cloudpickle.DEFAULT_PROTOCOL)
        memory = tensor.untyped_storage()
        key = memory.data_ptr(), memory.nbytes(), tensor.device, tensor.dtype
        return rebuild, (self._storages.setdefault(key, storage), *others)


@contextmanager
def _pickler() -> Iterator[_Pickler]:
    with _REGISTRY_LOCK:
        pickler = _Pickler()
        try:
            yield pickler
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)


def _path_to_failure(value: Any, seen: set[int]) -> list[str]:
    """Returns the names that lead from a function or a class to what cannot be pickled."""
    seen.add(id(value))
    for name, item in captured(value).items() if isinstance(value, FunctionType | type) else ():
        if id(item) not in seen:
            with _pickler() as pickler:
                try:
                    pickler.dump(item)
                except Exception:
                    return [name, *_path_to_failure(item, seen)]
    return []

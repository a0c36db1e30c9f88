"""Saves and restores random state and attributes, so that probes and failed steps do not change the run."""

import functools
import random
import sys
import sysconfig
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import nn
from transformers import Trainer, TrainerCallback

from trials.batching.patching import replaced
from trials.batching.private_torch import BUFFERS, without_dispatch_modes
from trials.batching.transfers import begin_copy_to_host

# An attribute is found by its owner and name, because a forward pass may assign a new value.
Attribute = tuple[Any, str]

# Anything larger is data, not a counter. Of a longer list, only the length is saved.
MAX_ITEMS, MAX_ELEMENTS, MAX_DEPTH = 1000, 2**16, 5
GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
_SCALARS = (bool, int, float, str, type(None))
_DATA = ("train_dataset", "eval_dataset", "data_collator")
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ABSENT = object()


class Contents:
    """Saves the containers, small tensors and generators that `roots` hold, and restores them in place."""

    def __init__(self, roots: Iterable[Any], through_functions: bool = False) -> None:
        self._through_functions = through_functions
        self._saved: dict[int, tuple[Any, Any]] = {}
        for root in roots:
            self._visit(root, MAX_DEPTH)

    def add(self, value: Any) -> None:
        if not torch.is_tensor(value):
            self._saved[id(value)] = value, _read(value)
        elif value.layout is torch.strided and not value.is_meta:
            with without_dispatch_modes():  # Every use of the copy comes after a `_read`, which waits.
                self._saved[id(value)] = value, begin_copy_to_host(value.detach())

    def has_changed(self) -> bool:
        return not all(_is_same(_read(value), saved) for value, saved in self._saved.values())

    def restore(self) -> None:
        for value, saved in self._saved.values():
            if not _is_same(_read(value), saved):
                _write(value, saved)

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, _SCALARS) or id(value) in self._saved:
            return
        if isinstance(value, torch.Tensor):
            if value.numel() <= MAX_ELEMENTS and not (value.requires_grad or isinstance(value, nn.Parameter)):
                self.add(value)
        elif isinstance(value, (list, *GENERATORS, types.CellType)) or (
            isinstance(value, dict | set | deque) and len(value) <= MAX_ITEMS
        ):
            self.add(value)
        for child in self._children(value) if depth else ():
            self._visit(child, depth - 1)

    def _children(self, value: Any) -> Iterable[Any]:
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            return items if len(value) <= MAX_ITEMS // 10 else ()
        if self._through_functions and callable(value) and not isinstance(value, nn.Module | type):
            return _used_by(value)
        if isinstance(value, types.CellType):
            return self._saved[id(value)][1]
        return [vars(value)] if is_users_object(value) else ()


class Snapshot:
    """Saves the global random generators and the given attributes, such as BatchNorm's buffers."""

    def __init__(self, device: torch.device, attributes: Iterable[Attribute] = ()) -> None:
        self._device = device
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)
        self._generators = self._read_generators()
        self._attributes = {(id(owner), name): _SavedAttribute(owner, name) for owner, name in attributes}

    def has_sampled(self) -> bool:
        return not _is_same(self._read_generators(), self._generators)

    def changed(self) -> list[Attribute]:
        return [(each.owner, each.name) for each in self._attributes.values() if each.has_changed()]

    def has_counted(self, owner: Any, name: str) -> bool:
        """Returns whether the attribute is an integer that has gone up by one."""
        saved, now = self._attributes.get((id(owner), name)), vars(owner).get(name)
        before = getattr(type(owner), name, 0) if saved is None else saved.value
        return type(now) is int and type(before) is int and now == before + 1

    def restore(self) -> None:
        python, numbers, cpu, *on_device = self._generators
        random.setstate(python)
        numpy.random.set_state(numbers)
        torch.set_rng_state(cpu)
        if self._accelerator is not None:
            self._accelerator.set_rng_state(*on_device, self._device)
        for each in self._attributes.values():
            each.restore()

    def _read_generators(self) -> list[Any]:
        on_device = [] if self._accelerator is None else [self._accelerator.get_rng_state(self._device)]
        return [random.getstate(), numpy.random.get_state(), torch.get_rng_state(), *on_device]


class TrainerSnapshot(Snapshot):
    """Saves all attributes of a Trainer and, if asked, of its modules. Restoring removes any new ones."""

    def __init__(self, trainer: Any, with_modules: bool = True) -> None:
        self._owners = [trainer, *(modules_of(trainer) if with_modules else ())]
        # TRL's online Trainers count their tokens in the state.
        super().__init__(trainer.args.device, [*self._present(), (trainer.state, "num_input_tokens_seen")])

    def changed(self) -> list[Attribute]:
        return super().changed() + self._new()

    def restore(self) -> None:
        super().restore()
        for owner, name in self._new():
            owner.__dict__.pop(name)

    def _present(self) -> list[Attribute]:
        return [(owner, name) for owner in self._owners for name in vars(owner) if name not in _DATA]

    def _new(self) -> list[Attribute]:
        return [(owner, name) for owner, name in self._present() if (id(owner), name) not in self._attributes]


class _SavedAttribute:
    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.value = value = vars(owner).get(name, _ABSENT)
        # Most of a module's attributes are empty tables of hooks, which need no copy.
        self._was_empty = isinstance(value, dict | set) and not value
        self._contents = None if self._was_empty or isinstance(value, _SCALARS) else Contents([value])
        if self._contents is not None and name == BUFFERS:  # A buffer of any size may be a running statistic.
            for buffer in owner.buffers(recurse=False):
                self._contents.add(buffer)

    def has_changed(self) -> bool:
        if not _is_same_item(vars(self.owner).get(self.name, _ABSENT), self.value):
            return True
        return self._contents.has_changed() if self._contents else self._was_empty and bool(self.value)

    def restore(self) -> None:
        if self.value is _ABSENT:
            vars(self.owner).pop(self.name, None)
        else:
            vars(self.owner)[self.name] = self.value
        if self._was_empty:
            self.value.clear()
        elif self._contents is not None:
            self._contents.restore()


def modules_of(trainer: Any) -> list[nn.Module]:
    """Returns the modules of the Trainer's model, and of any loss, teacher or reference model."""
    held = (each for each in vars(trainer).values() if isinstance(each, nn.Module))
    return list({id(module): module for each in held for module in each.modules()}.values())


@contextmanager
def unlogged(trainer: Any) -> Iterator[None]:
    """Drops what a loss logs by itself, which in a probe would reach the history and the callbacks."""
    with replaced(trainer, "log", lambda *args, **kwargs: None):
        yield


@contextmanager
def seeded(device: torch.device, name: str) -> Iterator[None]:
    """Seeds the random generators from `name` inside the block, and restores them afterwards."""
    before, seed = Snapshot(device), zlib.crc32(name.encode())
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    try:
        yield
    finally:
        before.restore()


def is_equal_tensor(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Returns whether the values are the same, NaN among them."""
    return one.shape == other.shape and bool(((one == other) | (one != one) & (other != other)).all())


def is_users_object(value: Any) -> bool:
    """Returns whether a script defines the value's class. Rewinding a library's object could break it."""
    is_plain = hasattr(value, "__dict__") and not isinstance(
        value, nn.Module | Trainer | TrainerCallback | type
    )
    return is_plain and is_users_class(type(value))


def is_users_class(cls: type) -> bool:
    return _is_users_module(cls.__module__)


@functools.cache
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    is_ours = name.startswith("trials.")
    return name == "__main__" or not (file is None or is_ours or file.startswith(_LIBRARY_FOLDERS))


def _used_by(function: Any) -> list[Any]:
    """Returns what a collator may keep its state in: attributes, closures and global generators."""
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, types.MethodType):
        return [function.__self__, function.__func__]
    if isinstance(function, types.FunctionType):
        named = (function.__globals__.get(name) for name in _names_in(function.__code__))
        generators = [each for each in named if isinstance(each, GENERATORS)]
        return [*(function.__closure__ or ()), *(function.__defaults__ or ()), *generators]
    is_collator = "collat" in type(function).__name__.lower() or is_users_object(function)
    return [getattr(function, "__dict__", None), type(function).__call__] if is_collator else []


def _names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


class _Items(list[Any]):
    """Holds a container's items, which are compared by identity."""


def _read(value: Any) -> Any:
    match value:
        case torch.Tensor():
            with without_dispatch_modes():  # The copy counts against no memory limit.
                return value.detach().to("cpu", copy=True)
        case dict():
            return _Items([*value, *value.values()])
        case list() if len(value) > MAX_ITEMS:
            return len(value)
        case list() | set() | deque():
            return _Items(value)
        case types.CellType():
            return _Items([] if value == types.CellType() else [value.cell_contents])
        case random.Random():
            return None if isinstance(value, random.SystemRandom) else value.getstate()
        case numpy.random.Generator():
            return value.bit_generator.state
    return value.get_state()


def _write(value: Any, saved: Any) -> None:
    match value:
        case torch.Tensor():
            if value.shape == saved.shape:
                value.detach().copy_(saved)
        case dict():
            value.clear()
            for key, item in zip(saved[: len(saved) // 2], saved[len(saved) // 2 :], strict=True):
                value[key] = item
        case list() if isinstance(saved, int):
            del value[saved:]
        case list() | set() | deque():
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(saved)
        case types.CellType():
            if saved:
                value.cell_contents = saved[0]
        case random.Random():
            value.setstate(saved)
        case numpy.random.Generator():
            value.bit_generator.state = saved
        case _:
            value.set_state(saved)


def _is_same(now: Any, saved: Any) -> bool:
    if isinstance(saved, _Items):
        return isinstance(now, _Items) and len(now) == len(saved) and all(map(_is_same_item, now, saved))
    if isinstance(saved, torch.Tensor):
        with without_dispatch_modes():
            return is_equal_tensor(now, saved)
    if isinstance(saved, numpy.ndarray):
        return numpy.array_equal(now, saved)
    if isinstance(saved, dict):
        return _is_same(list(now.values()), list(saved.values()))
    # Python's generator has a state of 625 integers, which one comparison covers.
    if isinstance(saved, list) or (isinstance(saved, tuple) and isinstance(saved[0], str)):
        return all(map(_is_same, now, saved))
    return now == saved


def _is_same_item(now: Any, saved: Any) -> bool:
    return now is saved or (isinstance(now, _SCALARS) and type(now) is type(saved) and now == saved)

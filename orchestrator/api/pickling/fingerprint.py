"""Hashes a function with all that it uses, so that the hash is the same after the kernel restarts.

Its pickle is not: that holds line numbers, random ids of classes, addresses of tensors and sets in any order.
"""

import dis
import functools
import hashlib
import sys
from collections.abc import Container, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

CACHED_FUNCTION = type(functools.cache(len))
_ATOMS = (type(None), bool, int, float, complex, str)
_PROTOCOL = 4  # Later ones give arrays as buffers.
_NO_PART_OF_A_CLASS = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl")


def fingerprint(function: Any, definitions: Container[int]) -> str:
    """Hashes what is pickled. `definitions` has the ids of the functions and classes that go whole."""
    digest = hashlib.sha256()
    seen: dict[int, tuple[int, Any]] = {}  # It keeps each object alive, so that its id stays its own.
    waiting = [function]
    while waiting:
        value = waiting.pop()
        if type(value) is bytes:
            digest.update(b"%d bytes " % len(value))
            digest.update(value)
        elif type(value) in _ATOMS:
            digest.update(f"{hex(value) if type(value) is int else ascii(value)},".encode())
        elif id(value) in seen:
            digest.update(b"again %d," % seen[id(value)][0])
        else:
            if type(value) not in (tuple, frozenset):  # Whether two equal ones are one is up to Python.
                seen[id(value)] = len(seen), value
            parts = _parts(value, definitions)
            digest.update(f"{type(value).__name__} of {len(parts)},".encode())
            waiting += parts
    return digest.hexdigest()


def captured(definition: FunctionType | type) -> dict[str, Any]:
    """Returns a class's bases and members, or the variables that a function takes from around it."""
    if isinstance(definition, type):
        members = {name: each for name, each in vars(definition).items() if name not in _NO_PART_OF_A_CLASS}
        return {base.__qualname__: base for base in definition.__bases__} | dict(sorted(members.items()))
    steps = (step for code in codes_in(definition.__code__) for step in dis.get_instructions(code))
    names = (step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME")))
    found = {name: definition.__globals__[name] for name in names if name in definition.__globals__}
    for name, cell in zip(definition.__code__.co_freevars, definition.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor:
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def _parts(value: Any, definitions: Container[int]) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return [*value, *value.values()]
    if type(value) in (set, frozenset):
        return sorted(value, key=repr)
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        return [value.co_code, value.co_consts, value.co_exceptiontable, *names]
    if isinstance(value, FunctionType | type):
        return _definition_parts(value, definitions)
    if type(value) is CACHED_FUNCTION:
        return [value.__wrapped__]
    if is_plain_tensor(value):
        torch = sys.modules["torch"]
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().flatten())
        content = hashlib.sha256(flat.view(torch.uint8).numpy()).digest()
        return [str(value.dtype), tuple(value.shape), value.requires_grad, content, vars(value) or None]
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(_PROTOCOL)
    if isinstance(reduced, str):
        return [reduced]
    return [list(each) if isinstance(each, Iterator) else each for each in reduced]


def _definition_parts(value: FunctionType | type, definitions: Container[int]) -> list[Any]:
    if id(value) not in definitions:
        return [value.__module__, value.__qualname__]
    if isinstance(value, type):
        return [value.__name__, captured(value)]
    return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), captured(value)]

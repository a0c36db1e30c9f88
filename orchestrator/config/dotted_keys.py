"""Addresses nested mappings by dotted keys."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any

MAX_DEPTH = 32


def is_within(key: str, outer: str) -> bool:
    """Says whether `key` is `outer`, or lies under it."""
    return key == outer or key.startswith((f"{outer}.", f"{outer}["))


def enclosing_keys(key: str) -> list[str]:
    """Returns the key, then each key around it, from the inside out."""
    # Without a limit, names full of dots would cost quadratic time and memory.
    ends = [separator.start() for separator in islice(re.finditer(r"(?<=.)[.\[]", key), 2 * MAX_DEPTH)]
    return [key, *(key[:end] for end in reversed(ends))]


def join(outer: str, name: str) -> str:
    return f"{outer}.{name}" if outer else name


def find(tree: Any, key: str) -> Any:
    """Returns the value at a key, or None."""
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def flatten(tree: dict[str, Any], outer: str = "") -> dict[str, Any]:
    """Returns each value that is no mapping, by its dotted key."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, join(outer, name)) if isinstance(value, dict) else {join(outer, name): value}
    return flat


def map_values(function: Callable[[Any, str], Any], tree: Any, key: str = "") -> Any:
    """Returns a copy of the tree, with `function(value, dotted key)` in place of each single value."""
    if isinstance(tree, dict):
        return {name: map_values(function, item, join(key, name)) for name, item in tree.items()}
    if isinstance(tree, list):
        return [map_values(function, item, f"{key}[{index}]") for index, item in enumerate(tree)]
    return function(tree, key)


def put(tree: dict[str, Any], key: str, value: Any) -> None:
    """Sets a key, making the mappings around it as needed."""
    *outer, last = key.split(".")
    for depth, name in enumerate(outer, start=1):
        if tree.get(name) is None:
            tree[name] = {}
        tree = tree[name]
        if not isinstance(tree, dict):
            raise ValueError(f"{'.'.join(outer[:depth])} is set to a value, so it can have no keys under it")
    tree[last] = value

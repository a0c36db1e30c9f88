"""Nested mappings, addressed by dotted keys."""

import re
from itertools import islice
from typing import Any

# Deeper than any config nests. Names full of dots would otherwise cost quadratic time and memory.
_MAX_LEVELS = 64


def is_within(key: str, outer: str) -> bool:
    """Whether `key` is `outer`, or lies under it."""
    return key == outer or key.startswith((f"{outer}.", f"{outer}["))


def enclosing_keys(key: str) -> list[str]:
    """The key, then each key around it, from the inside out."""
    ends = [separator.start() for separator in islice(re.finditer(r"(?<=.)[.\[]", key), _MAX_LEVELS)]
    return [key, *(key[:end] for end in reversed(ends))]


def join(outer: str, name: str) -> str:
    return f"{outer}.{name}" if outer else name


def find(tree: Any, key: str) -> Any:
    """The value at a key, or None."""
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def flatten(tree: dict[str, Any], outer: str = "") -> dict[str, Any]:
    """Each value that is no mapping, by its dotted key."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, join(outer, name)) if isinstance(value, dict) else {join(outer, name): value}
    return flat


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

"""Writes a config as YAML, with no text that could be taken for anything else."""

import re
from collections.abc import Iterator
from typing import Any

from orchestrator.config.dotted_keys import join

_PLAIN = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)([a-z_/]|\.\.?/)[\w./-]*", re.I | re.ASCII)
_WIDTH = 100


def yaml_lines(tree: dict[str, Any], outer: str = "", indent: str = "") -> Iterator[str]:
    for name, value in tree.items():
        key = join(outer, name)
        start, is_exact = f"{indent}{_flow(name)}:", key.removeprefix("parameters.").startswith("script.")
        line = f"{start} {_flow(value, is_exact)}"
        if isinstance(value, dict) and value and outer != "parameters":
            yield start
            yield from yaml_lines(value, key, f"{indent}  ")
        elif isinstance(value, list) and value and len(line) > _WIDTH:
            yield start
            yield from (f"{indent}  - {_flow(item, is_exact)}" for item in value)
        else:
            yield line


def _flow(value: Any, is_exact: bool = False) -> str:
    """A script gets a number as it is written. Elsewhere 1e-05 gains the point that YAML 1.1 needs."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item, is_exact)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(_flow(item, is_exact) for item in value)}]"
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) else '"' + "".join(map(_escaped, value)) + '"'
    if isinstance(value, float) and not is_exact:
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))
    return "null" if value is None else str(value).lower()


def _escaped(letter: str) -> str:
    return "\\" + letter if letter in '"\\' else letter if letter.isprintable() else repr(letter)[1:-1]

"""Chooses the settings with which today's script rebuilds the champion, and gives it today's test data.

Only the script knows which keys shape a model and which choose the data, so there are several candidates.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from types import MappingProxyType
from typing import Any

from orchestrator.config.dotted_keys import is_within
from orchestrator.config.schema.training_arguments import training_fields
from orchestrator.config.uris import without_secrets
from trials.masking.names import MASK

Key = tuple[str, ...]
_ABSENT = object()


@dataclass(frozen=True)
class Differences:
    """Holds the challenger's settings, and the champion's own values where they may matter and differ."""

    todays: Mapping[str, Any]
    own: dict[Key, Any]
    swept: frozenset[Key]  # Those of its keys that either sweep has searched, so they choose no test data.

    @classmethod
    def between(
        cls,
        champions: Mapping[str, Any],
        todays: Mapping[str, Any],
        swept: Collection[str],
        names_data: Callable[[str], bool],
        params: Mapping[str, Any] = MappingProxyType({}),
    ) -> "Differences":
        """`champions` were stored without most secrets. `names_data` tells the paths of today's data."""
        old, new = _leaves(without_secrets(dict(champions))), _leaves(todays)
        shown = _leaves(without_secrets(dict(todays)))
        for key in old:  # The champion's `params` keep a swept value that only looks like a secret.
            if old[key] == MASK and (name := ".".join(key)) in params:
                old[key], shown[key] = params[name], new.get(key, _ABSENT)
        own: dict[Key, Any] = {}
        for key in old | new:
            if not _is_always_todays(key) and old.get(key, _ABSENT) != shown.get(key, _ABSENT):
                value = _own_value(old.get(key, _ABSENT), new.get(key, _ABSENT), names_data)
                own |= {key: value} if value != new.get(key, _ABSENT) else {}
        is_swept = (key for key in own if any(is_within(".".join(key), each) for each in swept))
        return cls(todays, own, frozenset(is_swept))

    def candidates(self) -> Iterator[list[Key]]:
        """Yields the keys at which the champion keeps its own value: at first all, at last the swept."""
        fixed = [key for key in self.own if key not in self.swept]
        for count in sorted({0, 1, len(fixed) - 1, len(fixed)} - {-1}):
            for changed in combinations(fixed, count):
                yield [key for key in self.own if key not in changed]

    def settings(self, kept: Iterable[Key]) -> dict[str, Any]:
        tree = _without_leaves(self.todays)
        values = _leaves(self.todays) | {key: self.own[key] for key in kept}
        for (*outer, name), value in sorted(values.items(), key=lambda item: len(item[0])):
            if value is not _ABSENT:
                node = tree
                for part in outer:
                    node[part] = node[part] if isinstance(node.get(part), dict) else {}
                    node = node[part]
                node[name] = value
        return tree


def listed(keys: Iterable[Key]) -> str:
    return ", ".join(".".join(key).replace("script.argv", "script.args") for key in keys)


def _is_always_todays(key: Key) -> bool:
    """Trainer's own arguments shape neither a model nor its inputs, but some shape its loss or its speed."""
    is_trainers = key[0] == "training" and key[1] in ("batch_size", "optim_kwargs", *training_fields())
    return is_trainers or key[:2] == ("data", "files")


def _own_value(old: Any, new: Any, names_data: Callable[[str], bool]) -> Any:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):  # It may be a command line.
        return [_own_value(one, other, names_data) for one, other in zip(old, new, strict=True)]
    is_data = any(isinstance(each, str) and names_data(each) for each in _items(new))
    is_hidden = any(isinstance(each, str) and MASK in each for each in _items(old))
    return new if is_data or is_hidden else old


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _leaves(tree: Mapping[str, Any], outer: Key = ()) -> dict[Key, Any]:
    """Unlike dotted keys, these keep a name that has a dot in it whole."""
    found: dict[Key, Any] = {}
    for name, value in tree.items():
        found |= _leaves(value, (*outer, name)) if isinstance(value, dict) else {(*outer, name): value}
    return found


def _without_leaves(tree: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _without_leaves(value) for name, value in tree.items() if isinstance(value, dict)}

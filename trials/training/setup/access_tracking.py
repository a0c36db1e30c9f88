"""Tracks which settings a script reads, since a setting that nothing reads has no effect."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from trials.errors import InputError, suggestion
from trials.spec import Settings


class MissingSetting(KeyError, InputError):
    __str__ = Exception.__str__  # That of KeyError would quote the message.


class TrackedSettings(Settings):
    """Records each key that is read. A whole section counts as read, except for `training`."""

    def __init__(self, tree: dict[str, Any]) -> None:
        super().__init__(tree)
        self.read: set[str] = set()
        self.missing: set[str] = set()  # The script asked for these, and the config does not set them.
        self.has_copies = False  # A copy's reads are not seen, such as those of a data loader's worker.
        os.register_at_fork(before=self._mark_copied)

    def __getstate__(self) -> dict[str, Any]:
        self._mark_copied()
        return vars(self) | {"read": set(), "missing": set()}

    def _mark_copied(self) -> None:
        self.has_copies = True

    def __getitem__(self, key: str) -> Any:
        try:
            value = super().__getitem__(key)
        except KeyError:
            self.missing.add(key)
            advice = suggestion(key, keys) if (keys := list(_dotted_keys(self._tree))) else "It sets none."
            raise MissingSetting(f"the script reads {key}, which the config does not set. {advice}") from None
        if key == "training":
            return _TrackedSection(value, self.read)
        self.read.add(key)
        return value

    def was_read(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in self.read)

    def fix(self, key: str, part: str) -> str:
        """Says what to do about a key that the script's own optimizer, schedule or loss ignores."""
        return f'Make the {part} with settings["{key}"], or remove that key'

    def unread(self, with_sections: bool = False) -> list[str]:
        return [key for key in _dotted_keys(self._tree, with_sections) if not self.was_read(key)]


class _TrackedSection(dict[str, Any]):
    """Records reads of `training`. It is a real dict, so that a script can unpack it or write it as JSON."""

    def __init__(self, values: dict[str, Any], read: set[str]) -> None:
        super().__init__(values)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(f"training.{name}")
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(f"training.{name}")
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:  # Without this, unpacking would bypass __getitem__.
        return super().__iter__()


class AccessTracker:
    """Wraps the target, and records the attributes that are read. A call is recorded as `__call__`."""

    def __init__(self, target: Any, read: set[str]) -> None:
        vars(self).update(_target=target, _read=read)

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._read.add("__call__")
        return self._target(*args, **kwargs)


def _dotted_keys(tree: Mapping[str, Any], with_sections: bool = False, prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _dotted_keys(value, with_sections, f"{prefix}{name}.")
        if with_sections or not isinstance(value, Mapping):
            yield f"{prefix}{name}"

"""Translates the absolute paths in a sweep's records to where its project lies today."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.config.dotted_keys import map_values
from orchestrator.ledger import events
from trials.records import Evaluated, Started

if TYPE_CHECKING:
    from orchestrator.config.loader import LoadedConfig

_Value = TypeVar("_Value")
_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Place:
    """Holds a resolved config, and the folder at which its relative paths began."""

    config: dict[str, Any]
    config_folder: str = ""  # The first release did not record it.
    is_today: bool = False

    @classmethod
    def today(cls, loaded: "LoadedConfig") -> "Place":
        return cls(loaded.resolved(), str(loaded.path.parent), is_today=True)

    @classmethod
    def of(cls, start: Any) -> "Place":
        """Takes a `SweepStarted`, or a sweep's state."""
        return cls(start.config, start.config_folder)


class Move:
    """Maps a path to the one that lies in the same way to the config's folder, or to `output_dir`.

    A path that the later config still names has not moved, wherever it lies.
    """

    def __init__(self, before: Place, after: Place) -> None:
        self._folders: dict[str, str] = {}
        self._project = "/", "/"
        outputs = before.config.get("output_dir"), after.config.get("output_dir")
        if not all(outputs):
            return
        old, new = before.config_folder, after.config_folder
        if new and not old:
            old = beside(new, str(outputs[1]), str(outputs[0]))
        elif old and not new:
            new = beside(old, str(outputs[0]), str(outputs[1]))
        stored_folder = old if after.is_today else new if before.is_today else ""
        if outputs[0] == outputs[1] and stored_folder and os.path.isdir(stored_folder):  # noqa: PTH112
            return  # Another config that shares the `output_dir` has run there, and nothing has moved.
        # If both fit a path, the later one wins.
        anchors = [(str(one), str(other)) for one, other in (outputs, (old, new)) if one != other]
        if not anchors:
            return
        self._project = anchors[-1]
        stored, todays = _paths_in(before.config), _paths_in(after.config)
        for one, other in anchors:  # A path such as ../data lies outside both folders.
            self._folders |= {was: path for path in todays if (was := beside(path, other, one)) in stored}
        self._folders |= {other: other for _, other in anchors} | dict(anchors)
        self._folders |= {path: path for path in todays}

    def __bool__(self) -> bool:
        return bool(self._folders)

    def __call__(self, value: _Value) -> _Value:
        """Returns plain data with each path translated, be it a value, a key or an SQLite URI."""
        return self._moved(value) if self else value

    def of_file(self, name: str) -> str:
        """A script may open ../file, which no config names. If that is there too, it has come along."""
        if not self or not name.startswith("/") or name in self._folders:
            return self(name)
        if (moved := self(name)) == name and Path(other := beside(name, *self._project)).exists():
            return other
        return moved

    def _moved(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._moved(key): self._moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._moved, value))
        if not isinstance(value, str) or (path := _path_in(value)) is None:
            return value
        for outer in map(str, (Path(path), *Path(path).parents)):
            if outer in self._folders:
                new = self._folders[outer]
                return value if new == outer else value.replace(path, beside(path, outer, new), 1)
        return value


def in_paths_of(place: Place, history: Iterable[tuple[events.Event, int]]) -> Iterator[events.Event]:
    """Yields the events of `read_events` as if each start had been at this place."""
    move = Move(place, place)
    for event, _ in history:
        if isinstance(event, events.SweepStarted):
            move = Move(Place.of(event), place)
        reads = {move.of_file(name): each for name, each in events.reads_in(event).items()} if move else {}
        if move and isinstance(event, events.SweepStarted | events.TrialCreated | events.TrialMutated):
            values: dict[str, Any] = {each.name: move(getattr(event, each.name)) for each in fields(event)}
            values |= {"reads": reads} if reads else {}
            event = type(event)(**values)
        elif reads and isinstance(event, events.Reported) and isinstance(event.record, Started | Evaluated):
            event = replace(event, record=replace(event.record, reads=reads))
        yield event


def tracking_uri_at(output_dir: Path, config: dict[str, Any]) -> str:
    """Returns where a sweep's database is, for a reader that has no config but the stored one."""
    uri: str = config["mlflow"]["tracking_uri"]
    if (database := _path_in(uri)) is None:
        return uri
    here = beside(database, config["output_dir"], str(output_dir))
    return uri.replace(database, here, 1) if Path(here).is_file() else uri


def beside(path: str | Path, old: str | Path, new: str | Path) -> str:
    """Returns what lies to `new` as `path` lies to `old`."""
    return os.path.normpath(Path(new, os.path.relpath(path, old)))


def _path_in(text: str) -> str | None:
    path = text.removeprefix(_SQLITE).partition("?")[0] if text.startswith(_SQLITE) else text
    return path if path.startswith("/") else None


def _paths_in(config: dict[str, Any]) -> set[str]:
    values: list[Any] = []
    map_values(lambda value, _: values.append(value), config)
    return {path for value in values if isinstance(value, str) and (path := _path_in(value))}

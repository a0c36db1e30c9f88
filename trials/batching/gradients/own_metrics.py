"""Merges what micro-batches add to a Trainer's own counters and lists of metrics, as TRL's Trainers keep."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from trials.batching.state_snapshot import MAX_DEPTH, is_users_object

Path = tuple[Any, ...]
Readings = dict[Path, Any]  # A value is a number, or a list's entries.
_BOOKKEEPING = ("epoch", "runtime", "_per_second", "input_tokens_seen", "_delta")


class Change(NamedTuple):
    """Holds what one micro-batch has added: an amount to each counter, and entries to each list."""

    share: float
    added: Readings


class OwnMetrics:
    """Follows the attributes in `names`. Call `begin`, `add` after each micro-batch, and `merge`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.names: set[str] = set()
        self.changes: list[Change] = []
        self.equal: set[Path] = set()  # A check has shown that these come out as for the whole batch.
        self.unequal: set[Path] = set()
        self._varied: set[Path] = set()
        self._merged: set[Path] = set()
        self._first: Readings = {}
        self._last: Readings = {}

    @property
    def undecided(self) -> set[Path]:
        """Returns those that have differed between micro-batches, but not between those of a check."""
        return self._varied - self.equal - self.unequal

    @property
    def dependent(self) -> set[str]:
        """Returns the names of the counters and lists that a split batch may have changed."""
        return {str(path[-1]) for path in (self.unequal & self._merged) | self.undecided}

    def dependent_among(self, metrics: Mapping[str, bool]) -> set[str]:
        """Returns the metrics that splitting may have changed. Each maps to whether the loop made it."""
        doubtful = self.dependent
        # Where no list bears a metric's name, it may have been made of any of them.
        cleared = (
            {str(path[-1]) for path in self._last}
            if doubtful <= metrics.keys()
            else {str(path[-1]) for path in self.equal}
        )
        return {
            name
            for name, is_computed in metrics.items()
            if name in doubtful
            or (doubtful and not is_computed and name not in cleared and not name.endswith(_BOOKKEEPING))
        } - {"loss"}

    def read(self) -> Readings:
        return dict(_readings({name: getattr(self._trainer, name, None) for name in self.names}, ()))

    def begin(self) -> None:
        self.changes = []
        self._first = self._last = self.read()

    def add(self, share: float) -> None:
        before, self._last = self._last, self.read()
        added = ((path, _added(before.get(path), now)) for path, now in self._last.items())
        self.changes.append(Change(share, {path: each for path, each in added if each}))

    def merge(self, changes: Sequence[Change]) -> None:
        """Leaves what one pass over the batch would have. `changes` may include those of other ranks."""
        totals = {}
        self._merged.update(path for change in changes for path in change.added)
        for path in dict.fromkeys(path for change in changes for path in change.added):
            parts = [(change.share, change.added[path]) for change in changes if path in change.added]
            if not isinstance(parts[0][1], tuple):
                totals[path] = self._first.get(path, 0) + sum(amount for _, amount in parts)
            elif len(parts) == len(changes):
                self._write(path, [*self._first.get(path, ()), *self._merged_entries(path, parts)])
        if len(changes) > len(self.changes):
            self._write_totals(totals)

    def compare(self, whole: Readings) -> None:
        """Merges a check's micro-batches, and notes what comes out as in the whole batch's readings."""
        noted = set(self._varied), set(self._merged)
        self.merge(self.changes)
        self._varied, self._merged = noted  # No real batch was split.
        split = self.read()
        for path in whole.keys() | split.keys():
            entries = [change.added.get(path) for change in self.changes if change.share]
            if not _is_close(whole.get(path), split.get(path)):
                self.unequal.add(path)
            elif not all(_is_close(each, entries[0]) for each in entries) or not _are_means(entries):
                self.equal.add(path)
        self.equal -= self.unequal

    def _merged_entries(self, path: Path, parts: list[tuple[float, Any]]) -> list[Any]:
        if not _are_means(entries for _, entries in parts):
            return [entry for _, entries in parts for entry in entries]
        counted = [(share, entries[0]) for share, entries in parts if share] or [(1, parts[0][1][0])]
        if not all(_is_close(value, counted[0][1]) for _, value in counted):
            self._varied.add(path)
        return [sum(share * value for share, value in counted) / sum(share for share, _ in counted)]

    def _write_totals(self, totals: Readings) -> None:
        """Adds the other ranks' amounts to the counters, and to the lists that only repeat a counter."""
        for path, total in totals.items():
            if path in self.equal:
                for other in [each for each, now in self._last.items() if now == (self._last.get(path),)]:
                    self._write(other, [total])
                self._write(path, total)

    def _write(self, path: Path, value: Any) -> None:
        holder = vars(self._trainer)
        for key in path[:-1]:
            child = holder.setdefault(key, {})
            holder = child if isinstance(child, dict) else vars(child)
        if isinstance(holder.get(path[-1]), list):
            holder[path[-1]][:] = value
        else:
            holder[path[-1]] = value


def _readings(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, list):
        yield path, tuple(node)
    elif _is_number(node):
        yield path, node.clone() if torch.is_tensor(node) else node
    elif len(path) < MAX_DEPTH and (isinstance(node, dict) or is_users_object(node)):
        for key, child in (node if isinstance(node, Mapping) else vars(node)).items():
            yield from _readings(child, (*path, key))


def _added(before: Any, now: Any) -> Any:
    if not isinstance(now, tuple):
        return now - (before if _is_number(before) else 0)
    return now[len(before) :] if isinstance(before, tuple) else now


def _is_number(value: Any) -> bool:
    is_scalar = torch.is_tensor(value) and value.ndim == 0 and value.dtype != torch.bool
    return is_scalar or (isinstance(value, Real) and not isinstance(value, bool))


def _are_means(added: Iterable[Any]) -> bool:
    """Returns whether each micro-batch has appended one real number. Integers are counts, and stay apart."""

    def is_real(value: Any) -> bool:
        return isinstance(value, float) or (_is_number(value) and torch.as_tensor(value).is_floating_point())

    return all(isinstance(each, tuple) and len(each) == 1 and is_real(each[0]) for each in added)


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_close, one, other))
    if _is_number(one) and _is_number(other):
        return math.isclose(one, other, rel_tol=1e-5, abs_tol=1e-6)
    return one is other

"""Records which micro-batch sizes fit, as plain data that one trial can hand to the next.

    {"probe": {"512": {"fit": 20, "fail": 21}}, "evaluation": {"480": {"fail": 64}}}

For each kind of work and each length, it holds the most rows seen to fit and the fewest seen to fail. Work
under a rescue's activation checkpointing is of other kinds, such as "checkpointed probe".
"""

from collections.abc import Sequence
from typing import Literal

Kind = Literal["probe", "check", "forward", "training", "evaluation"]
Bounds = dict[str, int]
MeasurementTable = dict[str, dict[str, Bounds]]


def merge(older: MeasurementTable, newer: MeasurementTable) -> MeasurementTable:
    """Returns the union of two tables. Where they contradict each other, the newer one wins."""
    merged = {kind: dict(lengths) for kind, lengths in older.items()}
    for kind, lengths in newer.items():
        for length, bounds in lengths.items():
            known = merged.setdefault(kind, {})
            known[length] = _narrowed(known.get(length, {}), bounds)
    return merged


def _narrowed(older: Bounds, newer: Bounds) -> Bounds:
    bounds = dict(newer)
    if "fit" in older and older["fit"] < newer.get("fail", older["fit"] + 1):
        bounds["fit"] = max(older["fit"], newer.get("fit", 0))
    if "fail" in older and older["fail"] > newer.get("fit", 0):
        bounds["fail"] = min(older["fail"], newer.get("fail", older["fail"]))
    return bounds


def most_cautious(ranks: Sequence[MeasurementTable]) -> MeasurementTable:
    """Returns the sizes that fit on every rank, and those that failed on any."""
    table: MeasurementTable = {}
    keys = [(kind, length) for rank in ranks for kind in rank for length in rank[kind]]
    for kind, length in dict.fromkeys(keys):
        seen = [rank.get(kind, {}).get(length, {}) for rank in ranks]
        bounds = {}
        if all("fit" in each for each in seen):
            bounds["fit"] = min(each["fit"] for each in seen)
        if failures := [each["fail"] for each in seen if "fail" in each]:
            bounds["fail"] = min(failures)
        if bounds:
            table.setdefault(kind, {})[length] = bounds
    return table


class Measurements:
    """Holds this run's measurements and those of earlier runs.

    A cached measurement skips only the identical probe, so a run makes the same decisions with or without it.
    """

    def __init__(self, earlier: MeasurementTable | None, trusted: bool) -> None:
        self._earlier = earlier or {}
        self._trusted = self._earlier if trusted else {}
        # The table is replaced and never mutated, so that a caller can compare it with an earlier one.
        self.own: MeasurementTable = {}
        self.is_checkpointed = False

    def record(self, kind: Kind, rows: int, length: int, fitted: bool) -> None:
        self.own = merge(self.own, {self._name(kind): {str(length): {"fit" if fitted else "fail": rows}}})

    def fits(self, kind: Kind, rows: int, length: int) -> bool | None:
        """Returns whether the size is known to fit, or None if it has to be tried."""
        for table in (self.own, self._trusted):
            bounds = table.get(self._name(kind), {}).get(str(length), {})
            if rows >= bounds.get("fail", rows + 1):
                return False
            if rows <= bounds.get("fit", 0):
                return True
        return None

    def likely_rows(self, length: int) -> int | None:
        """Returns the size at which earlier probes reached the limit, if they did."""
        bounds = self._earlier.get(self._name("probe"), {}).get(str(length), {})
        return bounds.get("fit", 0) if "fail" in bounds else None

    def _name(self, kind: Kind) -> str:
        return f"checkpointed {kind}" if self.is_checkpointed and kind != "evaluation" else kind

"""Chooses the micro-batch size of evaluation."""

import sys

from trials.batching.memory.measurements import Measurements


class EvalSize:
    """Keeps a token budget for a micro-batch across evaluations, and halves it at each OOM."""

    def __init__(self, max_rows: int, measurements: Measurements) -> None:
        self._tokens = sys.maxsize
        self.max_rows = max_rows
        self._measurements = measurements
        self.rows = max_rows  # This many fit at the length that last failed.

    def rows_at(self, length: int) -> int:
        return max(1, min(self.max_rows, self._tokens // length))

    def may_fit(self, rows: int, length: int) -> bool:
        return rows <= self.rows_at(length) and not self.lower_if_known_to_fail(rows, length)

    def lower(self, rows: int, length: int) -> None:
        if rows > 1:  # A single failing row ends the run, so every run must try it for itself.
            self._measurements.record("evaluation", rows, length, fitted=False)
        self._halve(rows, length)

    def lower_if_known_to_fail(self, rows: int, length: int) -> bool:
        """Lowers the budget as a real failure would, so that micro-batches and rounding stay the same."""
        is_known = rows > 1 and self._measurements.fits("evaluation", rows, length) is False
        if is_known:
            self._halve(rows, length)
        return is_known

    def _halve(self, rows: int, length: int) -> None:
        self._tokens = min(self._tokens, (rows + 1) // 2 * length)
        self.rows = self.rows_at(length)

"""How many rows go in a pass of evaluation."""

import sys

from trials.batching.memory.measurements import Measurements


class PassSize:
    """A budget of tokens for one pass, halved whenever it fails. It lasts over all evaluations."""

    def __init__(self, max_rows: int, findings: Measurements) -> None:
        self._tokens = sys.maxsize
        self._max_rows = max_rows
        self._findings = findings
        self.rows = max_rows  # at the length that last failed

    def rows_at(self, length: int) -> int:
        return max(1, min(self._max_rows, self._tokens // length))

    def lower(self, rows: int, length: int) -> None:
        if rows > 1:  # a single row ends the run, so each run must see that for itself
            self._findings.note("evaluation", rows, length, fitted=False)
        self._halve(rows, length)

    def lower_if_known_to_fail(self, rows: int, length: int) -> bool:
        """Just as if it had been tried, so that the passes, and so the rounding, are the same."""
        is_known = rows > 1 and self._findings.fits("evaluation", rows, length) is False
        if is_known:
            self._halve(rows, length)
        return is_known

    def _halve(self, rows: int, length: int) -> None:
        self._tokens = min(self._tokens, (rows + 1) // 2 * length)
        self.rows = self.rows_at(length)

"""Cuts a batch where the padding saved outweighs one more pass.

Cuts decide the dropout masks, so nothing here may depend on a timing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy

from trials.batching.microbatch.partition import RowLengths

# The estimate is rough, so a plan must promise at least this share to replace the plain one.
LEAST_SAVING = 0.05


@dataclass(frozen=True)
class PassCost:
    """In any one unit."""

    fixed: float
    per_token: float
    per_pair: float  # of tokens in one sequence, for attention
    splitting_factor: float = 1  # over all passes, once there are several

    def of_row(self, widths: RowLengths) -> float:
        return sum(width * (self.per_token + width * self.per_pair) for width in widths)

    def of_passes(self, passes: Sequence[Sequence[int]], lengths: Sequence[RowLengths]) -> float:
        total = sum(self.fixed + len(rows) * self.of_row(_widths(rows, lengths)) for rows in passes)
        return total * (self.splitting_factor if len(passes) > 1 else 1)

    def is_worth_a_look(self, rows: int, length: int) -> bool:
        """False for a batch that costs less than a pass. On a GPU, reading its lengths would stall it."""
        return rows * self.of_row((length,)) > self.fixed


def bucket_by_length(
    plain: Sequence[Sequence[int]],
    plain_lengths: Sequence[RowLengths],
    lengths: Sequence[RowLengths],
    rows_at: Callable[[int], int],
    cost: PassCost,
) -> list[list[int]] | None:
    """The rows of `plain` in passes that fit and cost clearly less, longest first, if there are any.

    `plain_lengths` are the rows' lengths as `plain` would run them, and `lengths` those without padding.
    """
    to_beat = cost.of_passes(plain, plain_lengths) * (1 - LEAST_SAVING)
    order = sorted((row for rows in plain for row in rows), key=lambda row: (-sum(lengths[row]), row))
    if cost.fixed + sum(cost.of_row(lengths[row]) for row in order) >= to_beat:
        return None
    plans = [_cheapest(order, lengths, rows_at, cost)]
    if len(order) <= rows_at(sum(_widths(order, lengths))):
        plans.append([order])  # which escapes the splitting factor
    best = min(plans, key=lambda passes: cost.of_passes(passes, lengths))
    return best if cost.of_passes(best, lengths) < to_beat else None


def _cheapest(
    order: list[int], lengths: Sequence[RowLengths], rows_at: Callable[[int], int], cost: PassCost
) -> list[list[int]]:
    """A pass is taken to be as wide as all rows from its first on, which is exact for one sequence a row."""
    count = len(order)
    widths = list(accumulate((lengths[row] for row in reversed(order)), _wider))[::-1]
    sizes = numpy.arange(1, count + 1)
    cost_from, first_size = numpy.zeros(count + 1), [0] * count
    for start in reversed(range(count)):
        most = min(rows_at(sum(widths[start])), count - start)
        totals = sizes[:most] * cost.of_row(widths[start]) + cost_from[start + 1 : start + 1 + most]
        best = int(totals.argmin())
        cost_from[start], first_size[start] = cost.fixed + totals[best], best + 1
    passes, start = [], 0
    while start < count:
        passes.append(order[start : start + first_size[start]])
        start += first_size[start]
    return passes


def _wider(one: RowLengths, other: RowLengths) -> RowLengths:
    return tuple(map(max, one, other))


def _widths(rows: Sequence[int], lengths: Sequence[RowLengths]) -> RowLengths:
    return tuple(map(max, zip(*(lengths[row] for row in rows), strict=True)))

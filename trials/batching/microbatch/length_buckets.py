"""Splits a batch into length buckets where the padding saved outweighs the cost of one more micro-batch.

The buckets decide the dropout masks, so nothing here may depend on a timing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy

from trials.batching.microbatch.partition import RowLengths, padded_length, widest

# Buckets must save this share of the cost. The estimate is rough, and leaves out that libraries prepare
# their kernels anew for each shape.
MIN_SAVING = 0.15


@dataclass(frozen=True)
class CostModel:
    """Estimates the cost of micro-batches, in an arbitrary unit."""

    fixed: float
    per_token: float
    per_pair: float  # Attention pays this for each pair of tokens in a sequence.
    splitting_factor: float = 1  # It multiplies the total if there are several micro-batches.

    def of_row(self, widths: RowLengths) -> float:
        return sum(width * (self.per_token + width * self.per_pair) for width in widths)

    def of_groups(self, groups: Sequence[Sequence[int]], lengths: Sequence[RowLengths]) -> float:
        padded = (len(rows) * self.of_row(widest(lengths[row] for row in rows)) for rows in groups)
        total = sum(self.fixed + cost for cost in padded)
        return total * (self.splitting_factor if len(groups) > 1 else 1)

    def may_gain(self, rows: int, length: int) -> bool:
        """Returns False for a batch under the fixed cost, whose lengths are not worth reading."""
        return rows * self.of_row((length,)) > self.fixed


def bucket_by_length(
    plain: Sequence[Sequence[int]],
    plain_lengths: Sequence[RowLengths],
    lengths: Sequence[RowLengths],
    rows_at: Callable[[int], int],
    cost: CostModel,
) -> list[list[int]] | None:
    """Regroups the rows of `plain` into buckets that fit, longest first. Returns None if that saves little.

    `plain_lengths` are the rows' lengths as `plain` would run them, and `lengths` those without padding.
    """
    to_beat = cost.of_groups(plain, plain_lengths) * (1 - MIN_SAVING)
    order = sorted((row for rows in plain for row in rows), key=lambda row: (-sum(lengths[row]), row))
    if cost.fixed + sum(cost.of_row(lengths[row]) for row in order) >= to_beat:
        return None
    plans = [_cheapest(order, lengths, rows_at, cost)]
    if len(order) <= rows_at(padded_length(lengths[row] for row in order)):
        plans.append([order])  # A single micro-batch avoids the splitting factor.
    best = min(plans, key=lambda groups: cost.of_groups(groups, lengths))
    return best if cost.of_groups(best, lengths) < to_beat else None


def _cheapest(
    order: list[int], lengths: Sequence[RowLengths], rows_at: Callable[[int], int], cost: CostModel
) -> list[list[int]]:
    """Finds the cheapest buckets by dynamic programming. It is exact for rows of one sequence each."""
    count = len(order)
    # A bucket is assumed to be as wide as all rows from its first one on.
    widths = list(accumulate((lengths[row] for row in reversed(order)), lambda *pair: widest(pair)))[::-1]
    sizes = numpy.arange(1, count + 1)
    cost_from, first_size = numpy.zeros(count + 1), [0] * count
    for start in reversed(range(count)):
        most = min(rows_at(sum(widths[start])), count - start)
        totals = sizes[:most] * cost.of_row(widths[start]) + cost_from[start + 1 : start + 1 + most]
        best = int(totals.argmin())
        cost_from[start], first_size[start] = cost.fixed + totals[best], best + 1
    groups, start = [], 0
    while start < count:
        groups.append(order[start : start + first_size[start]])
        start += first_size[start]
    return groups

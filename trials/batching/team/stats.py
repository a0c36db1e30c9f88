"""Holds what a Trainer reports about memory and exactness, for one device or for a team."""

from collections.abc import Sequence
from typing import NamedTuple

from trials.batching.memory.measurements import MeasurementTable, most_cautious


class BatchingStats(NamedTuple):
    settled_batch_size: int | None
    settled_eval_batch_size: int
    oom_count: int
    peak_bytes: int | None
    statuses: frozenset[str]  # These are the verdicts under which batches were split.
    findings: MeasurementTable
    was_rescued: bool


def of_team(ranks: Sequence[BatchingStats]) -> BatchingStats:
    return BatchingStats(
        min((each.settled_batch_size for each in ranks if each.settled_batch_size is not None), default=None),
        min(each.settled_eval_batch_size for each in ranks),
        sum(each.oom_count for each in ranks),
        max((each.peak_bytes for each in ranks if each.peak_bytes is not None), default=None),
        frozenset().union(*(each.statuses for each in ranks)),
        most_cautious([each.findings for each in ranks]),
        any(each.was_rescued for each in ranks),
    )

"""Chooses the passes of a training batch: as memory demands, or cheaper ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trials.batching.gradients.accumulation import MicroBatches
from trials.batching.microbatch.batch import Batch
from trials.batching.microbatch.length_buckets import bucket_by_length
from trials.batching.microbatch.partition import plan_passes

if TYPE_CHECKING:
    from trials.batching.sizing.size_finder import MicroBatchSizeFinder


def plan(
    size_finder: "MicroBatchSizeFinder", batch: Batch, rows: Sequence[int], max_rows: int
) -> MicroBatches:
    capacity, trim, cost = size_finder.capacity, size_finder.verdict.trim, size_finder.cost

    def rows_at(length: int) -> int:
        return min(capacity.rows_at(length), max_rows)

    if len(rows) <= max_rows and capacity.takes_whole(len(rows), batch.width):
        plain = MicroBatches(batch, [list(rows)], trim and len(rows) < batch.rows)
    elif size_finder.may_split:
        plain = MicroBatches(batch, plan_passes(batch.lengths(trim), rows_at, rows), trim)
    else:  # a collator made more rows than were probed, and more than max_micro_batch
        raise size_finder.refusal(batch.rows, max_rows)
    if cost is None or not size_finder.may_cut_for_speed or not cost.is_worth_a_look(len(rows), batch.width):
        return plain
    cheaper = bucket_by_length(
        plain.passes, batch.lengths(plain.trim), batch.lengths(trim=True), rows_at, cost
    )
    return plain if cheaper is None else MicroBatches(batch, cheaper, trim=True)

"""Chooses the passes of a training batch: as memory demands, or cheaper ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trials.batching.batch import Batch
from trials.batching.cuts import cheaper_passes
from trials.batching.gradients import Parts
from trials.batching.sizing import plan_passes

if TYPE_CHECKING:
    from trials.batching.settling import Sizer


def plan(sizer: "Sizer", batch: Batch, rows: Sequence[int], most_rows: int) -> Parts:
    capacity, trim, cost = sizer.capacity, sizer.verdict.trim, sizer.cost

    def rows_at(length: int) -> int:
        return min(capacity.rows_at(length), most_rows)

    if len(rows) <= most_rows and capacity.takes_whole(len(rows), batch.width):
        plain = Parts(batch, [list(rows)], trim and len(rows) < batch.rows)
    elif sizer.may_split:
        plain = Parts(batch, plan_passes(batch.lengths(trim), rows_at, rows), trim)
    else:  # a collator made more rows than were probed, and more than max_micro_batch
        raise sizer.refusal(batch.rows, most_rows)
    if cost is None or not sizer.may_cut_for_speed or not cost.is_worth_a_look(len(rows), batch.width):
        return plain
    cheaper = cheaper_passes(plain.passes, batch.lengths(plain.trim), batch.lengths(trim=True), rows_at, cost)
    return plain if cheaper is None else Parts(batch, cheaper, trim=True)

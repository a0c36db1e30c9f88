"""Checks that activation checkpointing leaves the gradient as it is, with dropout on."""

import math
from functools import partial

from trials.batching.exactness.check import shorter_rows
from trials.batching.exactness.gradient_check import (
    gradient_norms,
    loss_weight,
    negate_gradients,
    relative_change,
)
from trials.batching.exactness.result import tolerance
from trials.batching.gradients.accumulation import Gradients
from trials.batching.memory import oom
from trials.batching.memory.checkpointing import ActivationCheckpointing
from trials.batching.memory.oom_guard import OomGuard
from trials.batching.microbatch.batch import Batch
from trials.batching.microbatch.collated import natural
from trials.batching.private_transformers import stock_item_count
from trials.batching.state_snapshot import TrainerSnapshot


def changes_gradient(
    checkpointing: ActivationCheckpointing, gradients: Gradients, guard: OomGuard, mixed: Batch, max_rows: int
) -> bool:
    """Compares on the smallest sample that has a gradient. It returns False if none fits both ways."""
    trainer = gradients.loss.trainer
    start = TrainerSnapshot(trainer)

    def add(sample: Batch) -> None:
        gradients.add_whole(sample.whole(), stock_item_count(trainer, sample.whole()), loss_weight(trainer))

    def compare(sample: Batch) -> float | None:
        try:
            add(sample)
        except Exception as error:  # The model need not take truncated rows, or so few.
            if oom.classify(error) is not None:
                raise
            return None
        sizes = gradient_norms(gradients)
        if not 0 < sizes.norm() < math.inf:
            return None
        negate_gradients(gradients)
        start.restore()
        with checkpointing.turned_on():
            add(sample)
        return relative_change(gradient_norms(gradients), sizes, tolerance(trainer))

    for sample in (*reversed(list(shorter_rows(mixed, max_rows))), natural(mixed).subset([0], trim=False)):
        change = guard.run(partial(compare, sample))
        gradients.drop()
        start.restore()
        if isinstance(change, float):
            return not change <= tolerance(trainer)
    return False

"""Defines a check's verdict, and how much of a difference rounding can explain."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from trials.batching.gradients.loss_items import EXAMPLES, Loss
from trials.batching.microbatch.batch import Batch, Method, Path
from trials.batching.microbatch.collated import split_by

# Rounding can explain a relative error up to these tolerances.
FULL_PRECISION_TOLERANCE = 1e-3
TOLERANCES = {"tf32": 1e-2, torch.float16: 2e-2, torch.bfloat16: 6e-2}
_STATUS_PRIORITY = ("unsplittable", "exact", "unverified")


@dataclass(frozen=True)
class ExactnessResult:
    status: Literal["exact", "unverified", "unsplittable"]
    trim: bool  # This says whether right padding may be dropped.
    evidence: str = ""
    method: Method = "slice"
    rule: str = EXAMPLES
    # The checked examples were alike in these respects, so a batch that is not needs a check of its own.
    items_per_example: float | None = None
    had_equal_lengths: bool = False
    even_inputs: tuple[str, ...] = ()  # Every row had as many items in these masks and labels.
    is_random: bool = False  # The model samples more than dropout masks.
    # In evaluation, they say how each output's parts are put together. A list that is named is concatenated.
    joins: dict[Path, int] = field(default_factory=dict)

    def covers(self, batch: Batch, loss: Loss) -> bool:
        """Returns whether the verdict holds for this batch too."""
        batch = split_by(batch, self.method)
        if self.status == "unsplittable":
            return True
        if not batch.is_splittable or (self.method == "collate" and batch.collator.is_random):
            return False
        if self.had_equal_lengths and len(set(batch.lengths(trim=True))) > 1:
            return False
        counts = loss.row_counts(batch.inputs) if self.even_inputs else {}
        if any(len(set(counts.get(name, ()))) > 1 for name in self.even_inputs):
            return False
        if self.items_per_example is None:
            return True
        return loss.count(self.rule, batch.whole(), batch.rows) == self.items_per_example * batch.rows


def most_informative(results: list[ExactnessResult]) -> ExactnessResult:
    """Picks among the ranks' results. A rank with less memory may have checked fewer rows."""
    return min(results, key=lambda each: (_STATUS_PRIORITY.index(each.status), each.trim))


def tolerance(trainer: Any) -> float:
    args = trainer.args
    precisions: set[Any] = {parameter.dtype for parameter in trainer.model.parameters()}
    if args.bf16 or args.fp16:
        precisions.add(torch.bfloat16 if args.bf16 else torch.float16)
    if args.device.type == "cuda":
        precisions.add("tf32")  # cuDNN uses it by default, and matrix products do on request.
    return max(TOLERANCES.get(precision, FULL_PRECISION_TOLERANCE) for precision in precisions)


def usual_rounding(tolerance: float) -> float:
    """Returns the error under which a rule is taken without trying the others."""
    return tolerance / (100 if tolerance <= FULL_PRECISION_TOLERANCE else 10)

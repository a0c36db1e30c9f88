"""Checks that a small batch gives the same gradient whole and split."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

from trials.batching.gradients.accumulation import Gradients
from trials.batching.memory import oom
from trials.batching.memory.measurements import Measurements
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.private_transformers import stock_item_count
from trials.batching.state_snapshot import dropout_zeroed

# Rounding can explain a relative error up to these tolerances.
FULL_PRECISION_TOLERANCE = 1e-3
TOLERANCES = {"tf32": 1e-2, torch.float16: 2e-2, torch.bfloat16: 6e-2}
# In full precision each parameter is judged by its own gradient plus this share of the whole. That finds a
# small router loss, and forgives gradients that are nothing but rounding, such as a key bias's.
NOISE_FLOOR = 0.01
# The fp16 scaler starts high, and expects to overflow at first.
SCALER_HEADROOM = 2**-6


@dataclass(frozen=True)
class ExactnessResult:
    status: Literal["exact", "unverified", "unsplittable"]
    trim: bool  # This says whether right padding may be dropped.
    evidence: str = ""


def check_exactness(
    gradients: Gradients, guard: OomGuard, measurements: Measurements, mixed: Batch, max_rows: int
) -> ExactnessResult:
    """Runs the check on `mixed`: a few rows of different labels and lengths, with a short one first."""
    rows = min(mixed.rows, max_rows)
    is_fresh = not gradients.loss.trainer.optimizer.state  # A resumed run has less free memory here.
    with dropout_zeroed(gradients.model):
        while rows >= 2:
            if measurements.fits("check", rows, mixed.width) is not False:
                sample = gradients.loss.batch(mixed.take(range(rows), trim=False))
                result = guard.run(_Comparison(gradients, sample).run)
                gradients.drop()
                if not isinstance(result, OomFailure):
                    return result
                if result.certain and is_fresh:
                    measurements.record("check", rows, mixed.width, fitted=False)
            rows = 2 if rows == 3 else rows // 2
    return unverified(gradients.loss.trainer.model, "two rows do not fit, so splitting could not be checked")


def unverified(model: Any, why: str) -> ExactnessResult:
    follows_its_mask = any(isinstance(module, PreTrainedModel) for module in model.modules())
    return ExactnessResult("unverified", trim=follows_its_mask, evidence=why)


def uneven_split(rows: int) -> list[list[int]]:
    edges = sorted({0, 1, (rows + 2) // 2, rows})
    return [list(range(start, end)) for start, end in pairwise(edges)]


def tolerance(trainer: Any) -> float:
    args = trainer.args
    precisions: set[Any] = {parameter.dtype for parameter in trainer.model.parameters()}
    if args.bf16 or args.fp16:
        precisions.add(torch.bfloat16 if args.bf16 else torch.float16)
    if args.device.type == "cuda":
        precisions.add("tf32")  # cuDNN uses it by default, and matrix products do on request.
    return max(TOLERANCES.get(precision, FULL_PRECISION_TOLERANCE) for precision in precisions)


class _Comparison:
    def __init__(self, gradients: Gradients, batch: Batch) -> None:
        self._gradients = gradients
        self._batch = batch
        self._trainer = trainer = gradients.loss.trainer
        self._num_items = stock_item_count(trainer, batch.whole())
        self._weight = 1 if trainer.accelerator.scaler is None else SCALER_HEADROOM
        self._tolerance = tolerance(trainer)
        self._failure = ""

    def run(self) -> ExactnessResult:
        groups = uneven_split(self._batch.rows)
        trimmed = self._difference(MicroBatches(self._batch, groups, trim=True))
        if math.isnan(trimmed):
            return unverified(self._trainer.model, "the first gradient is zero or not finite")
        if self._tolerance > FULL_PRECISION_TOLERANCE and _has_router_loss(self._trainer.model):
            return ExactnessResult("unsplittable", trimmed <= self._tolerance, "the loss includes a router's")
        if trimmed <= self._tolerance:
            return ExactnessResult("exact", trim=True)
        untrimmed = self._difference(MicroBatches(self._batch, groups, trim=False))
        if untrimmed <= self._tolerance:
            return ExactnessResult("exact", trim=False)
        if untrimmed == math.inf:
            return ExactnessResult("unsplittable", False, f"a micro-batch raises {self._failure}")
        noise = self._difference(None)
        if noise > self._tolerance and untrimmed < 3 * noise:
            return ExactnessResult("unverified", False, "the model is random even with dropout off")
        evidence = f"the gradient of {self._batch.rows} rows changes by {untrimmed:.1%} when they are split"
        return ExactnessResult("unsplittable", trim=trimmed < math.inf, evidence=evidence)

    def _difference(self, split: MicroBatches | None) -> float:
        """Returns the relative change from the whole gradient to that of `split`, or of a second run."""
        gradients = self._gradients
        gradients.drop()
        gradients.add_whole(self._batch.whole(), self._num_items, self._weight)
        sizes = self._norms()
        if not 0 < sizes.norm() < math.inf:
            return math.nan
        # Adding the second gradient to the negated first needs no copy of either.
        for parameter in gradients.parameters():
            if parameter.grad is not None:
                parameter.grad.neg_()
        try:
            if split is None:
                gradients.add_whole(self._batch.whole(), self._num_items, self._weight)
            else:
                gradients.add_split(split, self._num_items, self._weight)
        except Exception as error:
            if oom.classify(error) is not None:
                raise
            self._failure = f"{type(error).__name__}: {error}"
            return math.inf
        errors = self._norms()
        if self._tolerance <= FULL_PRECISION_TOLERANCE:
            difference = float((errors / (sizes + NOISE_FLOOR * sizes.norm())).max())
        else:
            difference = float(errors.norm() / sizes.norm())
        if not math.isfinite(difference):
            self._failure = "a gradient that is not finite"
            return math.inf
        return difference

    def _norms(self) -> torch.Tensor:
        return torch.tensor([_norm(parameter.grad) for parameter in self._gradients.parameters()])


def _has_router_loss(model: Any) -> bool:
    """Returns whether the model has a router loss, which is too small to detect in reduced precision."""
    return any(
        getattr(module, "router_aux_loss_coef", 0) and getattr(module.config, "output_router_logits", False)
        for module in model.modules()
        if isinstance(module, PreTrainedModel)
    )


def _norm(gradient: torch.Tensor | None) -> float:
    if gradient is None:
        return 0.0
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return float(torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)))

"""Finds the way to split a batch, and the rule to weight its parts, that give the whole batch's gradient."""

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from trials.batching.exactness.check import (
    NO_METHOD,
    Comparison,
    describe,
    fewer_rows,
    guess,
    hidden_coupling,
    shorter_rows,
    unsplittable,
)
from trials.batching.exactness.randomness import dropout_zeroed, second_views_scaled
from trials.batching.exactness.result import FULL_PRECISION_TOLERANCE, ExactnessResult, tolerance
from trials.batching.gradients.accumulation import Gradients
from trials.batching.gradients.loss_items import SUM
from trials.batching.memory import oom
from trials.batching.memory.measurements import Measurements
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.batch import Batch, Method, MicroBatches
from trials.batching.microbatch.collated import natural
from trials.batching.patching import replaced
from trials.batching.private_transformers import stock_item_count
from trials.batching.state_snapshot import TrainerSnapshot

# In full precision each parameter is judged by its own gradient plus this share of the whole. That finds a
# small router loss, and forgives gradients that are nothing but rounding, such as a key bias's.
NOISE_FLOOR = 0.01
# The fp16 scaler starts high, and expects to overflow at first.
SCALER_HEADROOM = 2**-6
# Losses alone settle a rule if they match this much more closely than they differ from each other.
LOSS_MATCH = 0.01
LATER_PASSES = 9973  # The loss is tried again as if it had been called this often.
CHECKED_BETA = 0.01
NO_GRADIENT = "the gradient is zero or not finite"
NO_MEMORY = "two examples do not fit, so splitting could not be checked"


@dataclass(eq=False)
class GradientCheck:
    """Checks the largest sample that fits."""

    gradients: Gradients
    guard: OomGuard
    measurements: Measurements
    max_rows: int
    methods: list[Method]

    def run(self, mixed: Batch, has_only_full_batches: bool) -> ExactnessResult:
        """Checks `mixed`, a few examples of different labels and lengths, or less if that does not fit."""
        loss = self.gradients.loss
        if coupling := hidden_coupling(loss.trainer):
            return unsplittable(mixed, loss, coupling)
        with dropout_zeroed(loss.trainer), second_views_scaled(self.gradients), _small_beta(loss.trainer):
            self._start = TrainerSnapshot(loss.trainer)
            for sample in fewer_rows(mixed, self.max_rows):
                result = self._attempt("check", sample, _GradientComparison.of_gradients)
                if isinstance(result, Exception) and has_only_full_batches:  # The first probe will tell.
                    return unsplittable(mixed, loss, f"a smaller batch raises {describe(result)}")
                if isinstance(result, Exception):
                    raise result
                if result is not None:
                    return result
            if loss.self_splitting:  # What follows compares the losses of single rows.
                return guess(mixed, loss, NO_MEMORY, self.methods)
            if (result := self._on_shorter_rows(list(shorter_rows(mixed, self.max_rows)))) is not None:
                return replace(result, had_equal_lengths=False, items_per_example=None, even_inputs=())
            if self._attempt("forward", mixed, _GradientComparison.lacks_loss_alone, rows=1) is True:
                return unsplittable(mixed, loss, "the loss of a single example is always zero")
        return guess(mixed, loss, NO_MEMORY, self.methods)

    def _on_shorter_rows(self, samples: list[Batch]) -> ExactnessResult | None:
        # If the cheapest comparison does not fit, none will.
        if not samples or self._attempt("forward", samples[-1], _GradientComparison.whole_loss) is None:
            return None
        for kind, compare in (
            ("check", _GradientComparison.of_gradients),
            ("forward", _GradientComparison.of_losses),
        ):
            for sample in samples:
                result = self._attempt(kind, sample, compare)
                if isinstance(result, ExactnessResult) and result.status != "unverified":
                    return result
        return None

    def _attempt(self, kind: Any, sample: Batch, compare: Callable[[Any], Any], rows: int = 0) -> Any:
        """Returns the comparison's result, or its error, or None if it does not fit."""
        rows = rows or sample.rows
        if self.measurements.fits(kind, rows, sample.width) is False:
            return None
        try:
            result = self.guard.run(
                partial(compare, _GradientComparison(self.gradients, sample, self._start, self.methods))
            )
        except Exception as error:
            if oom.classify(error) is not None:
                raise
            result = error
        self.gradients.drop()
        self._start.restore()
        if not isinstance(result, OomFailure):
            return result
        if result.certain and not self.gradients.loss.trainer.optimizer.state:  # Its state takes memory.
            self.measurements.record(kind, rows, sample.width, fitted=False)
        return None


class _GradientComparison(Comparison):
    def __init__(
        self, gradients: Gradients, batch: Batch, start: TrainerSnapshot, methods: list[Method]
    ) -> None:
        super().__init__(gradients.loss, batch, start, methods)
        self._gradients = gradients
        self._num_items = stock_item_count(self.trainer, batch.whole())
        self._weight = loss_weight(self.trainer)
        self._sizes: torch.Tensor | None = None  # These are set while the gradients are the whole batch's.

    def of_gradients(self) -> ExactnessResult:
        sizes = self._prepare(self.run_whole)
        if not 0 < sizes.norm() < math.inf:
            return guess(self.batch, self.loss, NO_GRADIENT, self.methods)
        if self.tolerance > FULL_PRECISION_TOLERANCE and _has_router_loss(self.trainer.model):
            return unsplittable(self.batch, self.loss, "the loss includes a router's", trim=True)
        # NLLB-MoE's experts fill up over the whole batch, which a few rows need not show.
        if any(hasattr(module, "batch_prioritized_routing") for module in self.trainer.model.modules()):
            return unsplittable(self.batch, self.loss, "the experts' capacity is shared by the batch")
        if self.pass_counters and self._reads_its_count():
            return unsplittable(self.batch, self.loss, "the loss depends on a count of its own calls")
        result, least = self._search()
        if result is not None:
            return result
        if least < math.inf and (noise := self._difference(None, "")) > self.tolerance:
            self._prepare(self.hold_still)  # The generator is one that no snapshot sees.
            result, least = self._search()
            noise = self._difference(None, "")
            if result is not None:
                return result
            if noise > self.tolerance and least < 3 * noise:
                return guess(
                    self.batch, self.loss, "the model has randomness that cannot be held still", self.methods
                )
        if least == math.inf:
            return unsplittable(self.batch, self.loss, self.failure or NO_METHOD)
        evidence = f"the gradient of {self.batch.rows} rows changes by {least:.1%} when they are split"
        return unsplittable(self.batch, self.loss, evidence, trim=not (self.failure or self.is_random))

    @torch.no_grad()
    def whole_loss(self) -> float:
        return self.run_whole(lambda: self._loss(self.batch.whole()))

    @torch.no_grad()
    def of_losses(self) -> ExactnessResult:
        """Compares the losses alone, which needs no memory for a backward pass."""
        whole, is_telling = self.whole_loss(), False
        for split in self.ways():
            losses = self.run_split(partial(self._losses, split))
            if losses is None or not all(map(math.isfinite, [whole, *losses])):
                continue
            rules = self.distinct_rules(split)
            errors = {rule: abs(whole - sum(map(operator.mul, each, losses))) for rule, each in rules.items()}
            rule = min(errors, key=errors.__getitem__)
            scale = abs(whole) if rule == SUM else max(losses) - min(losses)
            if errors[rule] < scale * LOSS_MATCH and scale > abs(whole) * self.tolerance:
                return self.exact(split, rule)
            if errors[rule] <= abs(whole) * self.tolerance:
                return guess(self.batch, self.loss, NO_MEMORY, self.methods)
            is_telling = not self.loss.is_cached
        if is_telling:
            return unsplittable(self.batch, self.loss, "the loss of two examples changes when they are split")
        return guess(self.batch, self.loss, NO_MEMORY, self.methods)

    @torch.no_grad()
    def lacks_loss_alone(self) -> bool:
        """Returns whether no example has a loss by itself, as with in-batch negatives."""
        batch, share_of = (
            natural(self.batch),
            self.loss.shares(self.loss.usual_rule(self.batch.inputs), self.batch),
        )
        alone = [each for row in range(batch.rows) if share_of(each := batch.take([row], trim=True), 1)]
        return not self.loss.is_cached and bool(alone) and all(self._loss(each) == 0 for each in alone)

    def _reads_its_count(self) -> bool:
        """Finds a slow schedule, which micro-batches would speed up by too little for one step to show."""
        return self._difference(None, "", LATER_PASSES) > self.tolerance >= self._difference(None, "")

    def _search(self) -> tuple[ExactnessResult | None, float]:
        least = math.inf
        for split in self.ways():
            rules = self.run_split(partial(self.distinct_rules, split)) or {}
            rule, error = self.best_rule(rules, partial(self._difference, split))
            if error <= self.tolerance:
                return self.exact(split, rule), error
            least = min(least, error)
        return None, least

    def _losses(self, split: MicroBatches) -> list[float]:
        return [self._loss(split.take(rows)) for rows in split.groups]

    def _loss(self, inputs: Any) -> float:
        count = stock_item_count(self.trainer, inputs)
        return float(self._gradients.add_whole(inputs, count, weight=0))

    def _prepare(self, run: Callable[[Callable[[], torch.Tensor]], torch.Tensor]) -> torch.Tensor:
        """Leaves the whole batch's gradient in the model."""
        sizes = self._sizes = run(self._whole_norms)
        self._gradients.own_metrics.names |= self.own_attributes
        self._readings = self._gradients.own_metrics.read()
        return sizes

    def _whole_norms(self) -> torch.Tensor:
        self._gradients.drop()
        self._gradients.add_whole(self.batch.whole(), self._num_items, self._weight)
        return gradient_norms(self._gradients)

    def _difference(self, split: MicroBatches | None, rule: str, passes_later: int = 0) -> float:
        """Returns the relative change from the whole gradient to that of `split`, or of a second run."""
        gradients, own = self._gradients, self._gradients.own_metrics
        sizes = self._prepare(self.run_whole) if self._sizes is None else self._sizes
        self._sizes = None
        negate_gradients(gradients)
        if split is None:
            work = partial(self._add_whole_again, passes_later)
        else:
            work = partial(gradients.add_split, split, rule, self._num_items, self._weight)
        if self.run_split(work) is None:
            return math.inf
        difference = relative_change(gradient_norms(gradients), sizes, self.tolerance)
        if not math.isfinite(difference):
            self.failure = self.failure or "a micro-batch has a gradient that is not finite"
            return math.inf
        if split is not None and difference <= self.tolerance:
            own.compare(self._readings)
        return difference

    def _add_whole_again(self, passes_later: int) -> torch.Tensor:
        for owner, name in self.pass_counters:
            setattr(owner, name, getattr(owner, name, 0) + passes_later)
        return self._gradients.add_whole(self.batch.whole(), self._num_items, self._weight)


def _small_beta(trainer: Any) -> AbstractContextManager[None]:
    """Keeps DPO's sigmoid from magnifying the rounding of whole replies, which on a GPU varies by shape."""
    if getattr(trainer, "loss_types", None) != ["sigmoid"] or tolerance(trainer) <= FULL_PRECISION_TOLERANCE:
        return nullcontext()
    return replaced(trainer, "beta", min(trainer.beta, CHECKED_BETA))


def loss_weight(trainer: Any) -> float:
    return 1 if trainer.accelerator.scaler is None else SCALER_HEADROOM


def gradient_norms(gradients: Gradients) -> torch.Tensor:
    return torch.tensor([_norm(parameter.grad) for parameter in gradients.parameters()])


def negate_gradients(gradients: Gradients) -> None:
    """Makes the next pass leave the difference of two gradients, which needs no copy of either."""
    for parameter in gradients.parameters():
        if parameter.grad is not None:
            parameter.grad.neg_()


def relative_change(errors: torch.Tensor, sizes: torch.Tensor, tolerance: float) -> float:
    if tolerance <= FULL_PRECISION_TOLERANCE:
        return float((errors / (sizes + NOISE_FLOOR * sizes.norm())).max())
    return float(errors.norm() / sizes.norm())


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

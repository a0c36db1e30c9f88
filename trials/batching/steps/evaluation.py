"""Evaluates in micro-batches, with a loss and predictions that do not depend on their size."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device

from trials.batching.errors import BatchCollapsed, CannotSplit, cannot_share
from trials.batching.exactness.evaluation_check import EvaluationCheck, Predict
from trials.batching.exactness.result import ExactnessResult, most_informative
from trials.batching.gradients.cached_losses import mini_batches_of
from trials.batching.gradients.gradient_cache import EncodedChunk, encode, join_chunks, loss_of
from trials.batching.gradients.loss_items import EXAMPLES, SUM, Loss, is_by_labels
from trials.batching.gradients.own_metrics import Change, OwnMetrics
from trials.batching.memory.eval_size import EvalSize
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.microbatch.collated import split_by
from trials.batching.microbatch.length_buckets import bucket_by_length
from trials.batching.microbatch.outputs import Part, Prediction, join_outputs
from trials.batching.microbatch.partition import even_size, partition_rows
from trials.batching.patching import replaced
from trials.batching.sizing.cost_model import evaluation_cost
from trials.batching.sizing.size_finder import MicroBatchSizeFinder
from trials.batching.sizing.split_checker import MAX_RECHECKS
from trials.batching.state_snapshot import TrainerSnapshot
from trials.batching.steps.train import MAX_TRIES_AT_SMALLEST_SIZE
from trials.batching.team.group import Team
from trials.batching.transfers import to_device, to_host

StockStep = Callable[[Any, bool], Prediction]  # It takes the inputs, and whether only the loss is needed.
SAME_MEAN = 1e-5  # Trainer takes its mean in float32.


class _Result(NamedTuple):
    part: Part
    share: float
    own_metrics: list[Change]


@dataclass(eq=False)
class Evaluation:
    """Evaluates one dataset. `size_finder` is None if the Trainer has not trained."""

    loss: Loss
    guard: OomGuard
    size: EvalSize
    size_finder: MicroBatchSizeFinder | None
    exact_only: bool
    team: Team | None
    # This is applied to each micro-batch, so that a whole batch's logits never have to fit at once.
    shrink_predictions: Callable[[Any, Any], Any] | None

    def __post_init__(self) -> None:
        self._trainer, finder = self.loss.trainer, self.size_finder
        self._cost = evaluation_cost(self.loss) if finder and finder.may_bucket else None
        self.own_metrics = OwnMetrics(self._trainer)
        # A training batch of one example is never checked, so it says nothing about the loss.
        training = (
            (finder.exactness, finder.samples.mixed) if finder and finder.samples.batch_size > 1 else None
        )
        self._check = EvaluationCheck(self.loss, self.guard, self.size, self.own_metrics, training)
        self._verdict: ExactnessResult | None = None
        self._checks = 0
        self._weighting: str | None = None  # This rule weights the losses of whole batches.
        self._lone: tuple[Batch, int] | None = None  # From this place on, the weights await that rule.
        self._totals: list[tuple[float, float]] = []
        self.statuses: set[str] = set()  # These are the verdicts under which batches were split.

    @property
    def mean_loss(self) -> float | None:
        items = sum(each for _, each in self._totals)
        mean = sum(loss * each for loss, each in self._totals if each) / items if items else math.nan
        return mean if self._totals else None

    def is_stock_mean(self, reported: float) -> bool:
        """Returns whether this is Trainer's mean of the batches' losses, so no subclass has changed it."""
        losses, size = [loss for loss, _ in self._totals], self._trainer.args.eval_batch_size
        if not all(map(math.isfinite, losses)):  # Trainer may have left those out.
            return True
        # Trainer repeats each loss `size` times, but the last one only as often as examples remain.
        total, count = sum(losses[:-1]) * size, (len(losses) - 1) * size
        means = ((total + losses[-1] * rest) / (count + rest) for rest in range(1, size + 1))
        return any(math.isclose(mean, reported, rel_tol=SAME_MEAN) for mean in means)

    def predict(self, model: Any, batch: Batch, stock_step: StockStep) -> Prediction:
        step = partial(self._run_stock, stock_step, False)
        results: Prediction | None = None
        if self.loss.self_splitting:
            results = self._run_in_mini_batches(batch, step)
        elif self.team is None and not self._may_bucket(batch, step):
            results = self._run_whole(batch, step)
        if results is None:
            loss, predictions, labels = self._run_split(model, batch, step)
        else:
            loss, predictions, labels = results
        if loss is not None:
            weight = self._weight_of(batch, partial(self._run_stock, stock_step, True))
            self._totals.append((float(loss), weight))
        if self._trainer.args.batch_eval_metrics:  # Such metrics expect tensors on the device, and keep none.
            return send_to_device((loss, predictions, labels), self._trainer.args.device)
        return loss, predictions, labels

    def _run_stock(self, stock_step: StockStep, loss_only: bool, inputs: Any) -> Prediction:
        rule = self.loss.usual_rule(inputs)
        is_counted = is_by_labels(rule) and not self._trainer.follows_stock
        items = self.loss.count(rule, inputs, 0) if is_counted else None
        with replaced(self._trainer, "_evaluation_items", items):
            loss, predictions, labels = stock_step(inputs, loss_only)
        if predictions is not None and self.shrink_predictions is not None:
            predictions = self.shrink_predictions(predictions, labels)
        return loss, predictions, labels

    def _attempt(self, step: Predict, inputs: Callable[[], Any]) -> Any:
        before = TrainerSnapshot(self._trainer, with_modules=False)
        outcome = self.guard.run(lambda: step(inputs()))
        if isinstance(outcome, OomFailure):
            before.restore()
            return outcome
        return outcome if self.team is None and self._trainer.args.batch_eval_metrics else to_host(outcome)

    def _run_whole(self, batch: Batch, step: Predict) -> Prediction | None:
        """Returns None if the batch does not fit."""
        failures, sized = 0, self._sized(batch)
        while batch.rows <= self.size.rows_at(sized.width):
            if self.size.lower_if_known_to_fail(batch.rows, sized.width):
                continue
            outcome = self._attempt(step, batch.whole)
            if not isinstance(outcome, OomFailure):
                return outcome
            failures = self._lower(MicroBatches(sized, [range(batch.rows)], trim=False), failures)
        return None

    def _run_in_mini_batches(self, batch: Batch, step: Predict) -> Prediction:
        """Gives the whole batch to a loss that splits it itself."""
        failures = 0
        while True:
            rows = min(batch.rows, self.size.rows_at(batch.width))
            with mini_batches_of(self.loss.self_splitting, rows) if rows < batch.rows else nullcontext():
                outcome = self._attempt(step, batch.whole)
            if not isinstance(outcome, OomFailure):
                return outcome
            failures = self._lower(MicroBatches(batch, [range(rows)], trim=False), failures)

    def _sized(self, batch: Batch) -> Batch:
        """Returns the batch with its length in the unit that its micro-batches would have."""
        if self._verdict is not None:
            return split_by(batch, self._verdict.method)
        return split_by(batch, "collate") if batch.tensor_rows != batch.rows and batch.items else batch

    def _may_bucket(self, batch: Batch, step: Predict) -> bool:
        if (
            self._cost is None
            or batch.rows != batch.tensor_rows
            or len(self._buckets(batch, range(batch.rows))) < 2
        ):
            return False
        verdict = self._verdict_for(batch, step, must_split=False)
        is_invisible = verdict.status == "exact" and verdict.method == "slice" and not self.own_metrics.names
        if not (is_invisible and verdict.trim):
            self._cost = None
        return self._cost is not None

    def _verdict_for(self, batch: Batch, step: Predict, must_split: bool) -> ExactnessResult:
        verdict = self._verdict
        is_covered = verdict is not None and verdict.covers(batch, self.loss)
        is_undecided = self.team is None and bool(self.own_metrics.undecided)
        if verdict is None or not is_covered or (is_undecided and self._checks < MAX_RECHECKS):
            self._checks += 1
            verdict = self._verdict = self._agreed(self._check.run(batch, step, must_split))
        return verdict

    def _agreed(self, own: ExactnessResult) -> ExactnessResult:
        return most_informative(self._with_other_ranks("the evaluation's check", [own]))

    def _run_split(self, model: Any, batch: Batch, step: Predict) -> Prediction:
        if batch.rows == 1:  # One rank runs it, and the others wait for its result.
            own = [] if self.team is not None and self.team.rank else [self._run_whole(batch, step)]
            return self._with_other_ranks("the predictions", own)[0]
        verdict = self._verdict_for(batch, step, must_split=True)
        batch = split_by(batch, verdict.method)
        if verdict.status == "unsplittable" and self.exact_only:
            fitting = min(self.size.rows_at(batch.width), batch.rows)
            raise (
                cannot_share(verdict.evidence)
                if self.team
                else CannotSplit(batch.rows, fitting, verdict.evidence)
            )
        self.statuses.add(verdict.status)
        self.own_metrics.begin()
        own_rows = self._own_rows(batch)
        results = self._with_other_ranks("the predictions", self._run_micro_batches(batch, own_rows, step))
        self.own_metrics.merge([change for each in results for change in each.own_metrics])
        loss = results[0].part.output[0]
        if loss is not None and self.loss.is_cached and len(results) > 1:
            loss = self._cached_loss(model, batch, own_rows)
        elif loss is not None:
            loss = torch.tensor(
                float(sum(each.share * float(each.part.output[0]) for each in results if each.share))
            )
        return loss, *join_outputs([each.part for each in results], verdict.joins)

    def _own_rows(self, batch: Batch) -> list[int]:
        if self.team is None:
            return list(range(batch.rows))
        rank, ranks = self.team.rank, self.team.size
        if self._is_by_length(batch):
            return batch.shard(rank, ranks)
        return list(range(batch.rows * rank // ranks, batch.rows * (rank + 1) // ranks))

    def _is_by_length(self, batch: Batch) -> bool:
        """Returns whether rows may be regrouped by length. Otherwise they must stay in their order."""
        return (
            self._verdict is not None
            and self._verdict.trim
            and batch.method == "slice"
            and not self.own_metrics.names
        )

    def _run_micro_batches(self, batch: Batch, left: list[int], step: Predict) -> list[_Result]:
        assert self._verdict is not None
        results: list[_Result] = []
        failures, rule, share_of = 0, self._verdict.rule, self.loss.shares(self._verdict.rule, batch)
        buckets = self._buckets(batch, left) if self._is_by_length(batch) else [left]
        while buckets := [each for each in buckets if each]:
            # The first slice keeps its padding, so that the joined outputs are as wide as Trainer's.
            trim = self._verdict.trim and (bool(results) or batch.method != "slice")
            rows = self._next_rows(batch, buckets[0], trim)
            split = MicroBatches(batch, [rows], trim)
            if self.size.lower_if_known_to_fail(*split.shape()):
                continue
            inputs = split.take(rows)
            share = share_of(inputs, len(rows))
            outcome = self._attempt(step, partial(to_device, inputs, self._trainer.args.device))
            if isinstance(outcome, OomFailure):
                failures = self._lower(split, failures)
                continue
            self.own_metrics.add(len(rows) / batch.rows if rule == SUM else share)
            results.append(_Result(Part(rows, outcome), share, to_host(self.own_metrics.changes[-1:])))
            buckets[0] = sorted(set(buckets[0]) - set(rows))
        return results

    def _buckets(self, batch: Batch, rows: Sequence[int]) -> list[list[int]]:
        if self._cost is None or not self._cost.may_gain(len(rows), batch.width):
            return [list(rows)]
        lengths, rows_at = batch.lengths(trim=True), self.size.rows_at
        plain = partition_rows(lengths, rows_at, rows)
        return bucket_by_length(plain, lengths, lengths, rows_at, self._cost) or [list(rows)]

    def _with_other_ranks(self, purpose: str, own: list[Any]) -> list[Any]:
        return own if self.team is None else list(chain.from_iterable(self.team.exchange(purpose, own)))

    def _next_rows(self, batch: Batch, left: list[int], trim: bool) -> list[int]:
        if not self._is_by_length(batch):
            return left[: even_size(len(left), self.size.rows_at(batch.width))]
        rows_at = self.size.rows_at if trim else lambda _: self.size.rows_at(batch.width)
        return partition_rows(batch.lengths(trim=True), rows_at, left)[0]

    def _weight_of(self, batch: Batch, loss_only: Predict) -> float:
        """Returns the batch's label tokens if the loss is a mean over those, and else its examples."""
        rule = self._weighting or self.loss.usual_rule(batch.inputs)
        items = self.loss.count(rule, batch.whole(), batch.rows)
        if self._weighting is not None or not is_by_labels(rule) or (items == batch.rows and not self._lone):
            return items
        verdict = self._check.training[0] if self._check.training else None
        if verdict is None or verdict.status != "exact":
            if (sample := self._with_two_examples(batch, items)) is None:
                return items
            verdict = self._verdict or self._agreed(self._check.run(sample, loss_only, must_split=False))
        is_by_tokens = verdict.status != "unsplittable" and is_by_labels(verdict.rule)
        self._weighting = verdict.rule if is_by_tokens else EXAMPLES
        if self._lone is not None:
            lone, at = self._lone
            weight = self._weight_of(lone, loss_only)
            self._totals[at:] = [(loss, weight) for loss, _ in self._totals[at:]]
        return self._weight_of(batch, loss_only)

    def _with_two_examples(self, batch: Batch, items: float) -> Batch | None:
        """Pairs a single example with an earlier one of another label count, since one shows no rule."""
        if batch.rows > 1:
            return batch
        lone, at = self._lone = self._lone or (batch, len(self._totals))
        if lone is not batch and lone.items and items != self._totals[at][1]:
            with suppress(Exception):  # The collator need not pad.
                return batch.of_items([*lone.items, *batch.items])
            self._weighting = self.loss.usual_rule(batch.inputs)
        return None

    @torch.no_grad()
    def _cached_loss(self, model: Any, batch: Batch, own_rows: list[int]) -> torch.Tensor:
        def encode_all(split: MicroBatches) -> list[EncodedChunk]:
            return [
                (batch.positions(rows), encode(self._trainer, model, split.take(rows)))
                for rows in split.groups
            ]

        def joint_loss(_: MicroBatches) -> torch.Tensor:
            return loss_of(self._trainer, model, join_chunks(self._trainer, chunks), batch.whole())

        own = to_host(self._until_it_fits(encode_all, batch, own_rows)) if own_rows else []
        chunks = self._with_other_ranks("the encodings", own)
        return self._until_it_fits(joint_loss, batch, range(batch.rows)).float().cpu()

    def _until_it_fits(self, work: Callable[[MicroBatches], Any], batch: Batch, rows: Sequence[int]) -> Any:
        failures, trim = 0, self._verdict is not None and self._verdict.trim
        while True:
            split = MicroBatches(batch, partition_rows(batch.lengths(trim), self.size.rows_at, rows), trim)
            if any(self.size.lower_if_known_to_fail(*split.shape(each)) for each in split.groups):
                continue
            outcome = self.guard.run(partial(work, split))
            if not isinstance(outcome, OomFailure):
                return outcome
            failures = self._lower(split, failures)

    def _lower(self, split: MicroBatches, single_row_failures: int) -> int:
        rows, length = split.shape()
        self.size.lower(rows, length)
        single_row_failures += rows == 1
        if single_row_failures == MAX_TRIES_AT_SMALLEST_SIZE:
            cause = f"in evaluation: {self.guard.cause(nothing_fits=True)}"
            raise BatchCollapsed(0, self._trainer.min_batch_size, length, cause)
        return single_row_failures

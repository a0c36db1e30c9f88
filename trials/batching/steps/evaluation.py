"""Evaluation in passes of its own size, with a loss that does not depend on that size."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import torch
from transformers.trainer_pt_utils import nested_concat

from trials.batching.errors import BatchCollapsed, CannotSplit, cannot_share
from trials.batching.gradients import gradient_cache
from trials.batching.gradients.accumulation import Loss
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.batch import Batch, MicroBatches, map_tensors, to_host
from trials.batching.microbatch.length_buckets import bucket_by_length
from trials.batching.microbatch.partition import plan_passes, shard_rows
from trials.batching.patching import replaced
from trials.batching.private_transformers import on_device
from trials.batching.sizing import exactness
from trials.batching.sizing.cost_model import evaluation_cost
from trials.batching.sizing.probe_samples import SAMPLE_ROWS
from trials.batching.sizing.size_finder import MicroBatchSizeFinder
from trials.batching.steps.eval_size import PassSize
from trials.batching.steps.train import TRIES_AT_THE_SMALLEST_SIZE
from trials.batching.team.group import Team

Prediction = tuple[Any, Any, Any]  # loss, predictions, labels


class _Pass(NamedTuple):
    rows: Sequence[int]
    output: Prediction
    items: float


class Evaluation:
    """One run over one data set."""

    def __init__(
        self,
        loss: Loss,
        attempts: OomGuard,
        size: PassSize,
        size_finder: MicroBatchSizeFinder | None,
        exact_only: bool,
        team: Team | None,
    ) -> None:
        self._loss = loss
        self._trainer = loss.trainer
        self._attempts = attempts
        self._size = size
        self._exact_only = exact_only
        self._team = team
        # Applied to each pass, so that a whole batch's logits never have to fit at once.
        self._shrink_predictions = self._trainer.preprocess_logits_for_metrics
        found = None if size_finder is None else size_finder.verdict.exactness
        self._trim = size_finder is not None and found == "exact" and size_finder.verdict.trim
        self._cost = (
            evaluation_cost(loss) if size_finder is not None and size_finder.may_cut_for_speed else None
        )
        self._telling_rows = (
            size_finder.samples.mixed if size_finder is not None and found == "unsplittable" else None
        )
        self._may_differ = found == "unsplittable" or (found is None and not loss.is_cached)
        self._totals: list[tuple[float, float]] = []
        self.is_approximate = False

    @property
    def mean_loss(self) -> float | None:
        return _mean(self._totals) if self._totals else None

    def predict(self, model: Any, inputs: Any, stock_step: Callable[[Any], Prediction]) -> Prediction:
        batch = self._loss.batch(inputs)
        own_rows = list(range(batch.rows))
        if self._team is not None:
            own_rows = shard_rows(batch.lengths(trim=True), self._team.size)[self._team.rank]
        passes = self._with_other_ranks("the predictions", self._run_passes(batch, own_rows, stock_step))
        loss, predictions, labels = passes[0].output
        if len(passes) > 1:
            predictions, labels = _join(passes, 1), _join(passes, 2)
            if loss is not None and self._loss.is_cached:
                loss = self._cached_loss(model, batch, own_rows)
            elif loss is not None:
                loss = torch.tensor(_mean_loss(passes))
        if loss is not None:
            self._totals.append((float(loss), sum(each.items for each in passes)))
        if self._trainer.args.batch_eval_metrics:  # such metrics expect the device's tensors, and keep none
            return on_device(self._trainer, (loss, predictions, labels))
        return loss, predictions, labels

    def _run_passes(
        self, batch: Batch, left: list[int], stock_step: Callable[[Any], Prediction]
    ) -> list[_Pass]:
        passes: list[_Pass] = []
        single_row_failures = 0
        cuts = self._cuts_for_speed(batch, left)
        while left:
            # The first pass keeps its padding, so that the joined outputs are as wide as Trainer's own.
            trim = self._trim and bool(passes)
            rows = self._next_rows(batch, cuts[0], trim)
            parts = MicroBatches(batch, [rows], trim)
            if self._size.lower_if_known_to_fail(*parts.current_shape()):
                continue
            if len(rows) < batch.rows and self._may_differ:
                self._check_splitting(batch, len(rows), stock_step)
            outcome = self._attempts.run(partial(self._run_pass, stock_step, parts))
            if isinstance(outcome, OomFailure):
                single_row_failures = self._lower(parts, single_row_failures)
                continue
            if len(cuts) > 1 and not passes and not _can_be_joined(outcome, batch.width):
                self._cost, cuts = None, [left]
                continue
            if self._team is not None or not self._trainer.args.batch_eval_metrics:
                outcome = outcome._replace(output=map_tensors(outcome.output, to_host))
            passes.append(outcome)
            left = sorted(set(left) - set(rows))
            cuts = [rest for cut in cuts if (rest := sorted(set(cut) - set(rows)))]
        return passes

    def _cuts_for_speed(self, batch: Batch, rows: list[int]) -> list[list[int]]:
        if self._cost is None or not self._cost.is_worth_a_look(len(rows), batch.width):
            return [rows]
        lengths, rows_at = batch.lengths(trim=True), self._size.rows_at
        cuts = bucket_by_length(plan_passes(lengths, rows_at, rows), lengths, lengths, rows_at, self._cost)
        return cuts or [rows]

    def _with_other_ranks(self, purpose: str, own: list[Any]) -> list[Any]:
        return own if self._team is None else list(chain.from_iterable(self._team.exchange(purpose, own)))

    def _next_rows(self, batch: Batch, left: list[int], trim: bool) -> list[int]:
        if len(left) == batch.rows <= self._size.rows_at(batch.width):
            return left
        rows_at = self._size.rows_at if trim else lambda _: self._size.rows_at(batch.width)
        return plan_passes(batch.lengths(self._trim), rows_at, left)[0]

    def _run_pass(self, stock_step: Callable[[Any], Prediction], parts: MicroBatches) -> _Pass:
        rows = parts.passes[0]
        inputs = parts.batch.whole() if len(rows) == parts.batch.rows else parts.take(rows)
        items = self._loss.count_items(inputs)
        with replaced(self._trainer, "_evaluation_items", None if self._loss.has_own_count else items):
            loss, predictions, labels = stock_step(inputs)
        if predictions is not None and self._shrink_predictions is not None:
            predictions = self._shrink_predictions(predictions, labels)
        return _Pass(rows, (loss, predictions, labels), items)

    def _cached_loss(self, model: Any, batch: Batch, own_rows: list[int]) -> torch.Tensor:
        trainer = self._trainer
        encode = partial(gradient_cache.evaluation_pieces, trainer, model)
        own = map_tensors(self._until_it_fits(encode, batch, own_rows), to_host) if own_rows else []
        pieces = self._with_other_ranks("the encodings", own)
        loss = self._until_it_fits(
            lambda _: gradient_cache.evaluation_loss(trainer, model, pieces, batch), batch, range(batch.rows)
        )
        return loss.float().cpu()

    def _until_it_fits(self, work: Callable[[MicroBatches], Any], batch: Batch, rows: Sequence[int]) -> Any:
        single_row_failures = 0
        while True:
            parts = MicroBatches(
                batch, plan_passes(batch.lengths(self._trim), self._size.rows_at, rows), self._trim
            )
            if any(self._size.lower_if_known_to_fail(*parts.shape(each)) for each in parts.passes):
                continue
            outcome = self._attempts.run(partial(work, parts))
            if not isinstance(outcome, OomFailure):
                return outcome
            single_row_failures = self._lower(parts, single_row_failures)

    def _lower(self, parts: MicroBatches, single_row_failures: int) -> int:
        rows, length = parts.current_shape()
        self._size.lower(rows, length)
        single_row_failures += rows == 1
        if single_row_failures == TRIES_AT_THE_SMALLEST_SIZE:
            cause = f"in evaluation: {self._attempts.cause(nothing_fits=True)}"
            raise BatchCollapsed(0, self._trainer.min_batch_size, length, cause)
        return single_row_failures

    def _check_splitting(self, batch: Batch, fitting: int, stock_step: Callable[[Any], Prediction]) -> None:
        """For a loss that training has not cleared. One that it refused may pass here, as with BatchNorm."""
        sample = self._telling_rows or batch
        rows = min(sample.rows, SAMPLE_ROWS, self._size.rows_at(sample.width))
        while self._size.lower_if_known_to_fail(rows, sample.width):
            rows = self._size.rows_at(sample.width)
        tolerance = exactness.tolerance(self._trainer)
        if self._telling_rows is not None:
            is_close = partial(math.isclose, rel_tol=tolerance / 10)
        else:  # nothing speaks against this loss, and a trained model's may be little more than rounding
            is_close = partial(math.isclose, rel_tol=tolerance, abs_tol=tolerance / 10)

        def mean_loss(passes: list[list[int]]) -> float:
            return _mean_loss(
                [self._run_pass(stock_step, MicroBatches(sample, [each], trim=False)) for each in passes]
            )

        def differs() -> bool:
            whole, split = mean_loss([list(range(rows))]), mean_loss(exactness.uneven_passes(rows))
            if is_close(whole, split):
                return False
            # A loss that is random, or not a number, shows nothing.
            return is_close(whole, mean_loss([list(range(rows))]))

        # Where two rows do not fit, only training's finding is left to go by.
        outcome = self._attempts.run(differs) if rows > 1 else self._telling_rows is not None
        if isinstance(outcome, OomFailure):
            self._size.lower(rows, sample.width)
            self._check_splitting(batch, fitting, stock_step)
            return
        self._may_differ = False
        if outcome and self._exact_only:
            evidence = "the evaluation loss changes when a batch is split"
            raise CannotSplit(batch.rows, fitting, evidence) if self._team is None else cannot_share(evidence)
        self.is_approximate = outcome


def _mean_loss(passes: list[_Pass]) -> float:
    return _mean([(float(each.output[0] or 0), each.items) for each in passes])


def _mean(losses_and_items: list[tuple[float, float]]) -> float:
    counted = [(loss, items) for loss, items in losses_and_items if items]
    all_items = sum(items for _, items in counted)
    return sum(loss * items for loss, items in counted) / all_items if all_items else math.nan


def _can_be_joined(first: _Pass, width: int) -> bool:
    """Whether all outputs are tensors by row, with tokens along no axis but the one that Trainer pads."""

    def is_plain(node: Any) -> bool:
        if isinstance(node, Mapping | list | tuple):
            return all(map(is_plain, node.values() if isinstance(node, Mapping) else node))
        return torch.is_tensor(node) and node.shape[:1] == (len(first.rows),) and width not in node.shape[2:]

    return all(each is None or is_plain(each) for each in first.output[1:])


def _join(passes: list[_Pass], field: int) -> Any:
    if passes[0].output[field] is None:
        return None
    positions = torch.tensor([row for each in passes for row in each.rows]).argsort()
    joined = reduce(nested_concat, (each.output[field] for each in passes))
    return map_tensors(joined, lambda each: each[positions] if len(each) == len(positions) else each)

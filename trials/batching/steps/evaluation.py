"""Evaluates in micro-batches, with a loss that does not depend on their size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import torch
from accelerate.utils import recursively_apply
from transformers.trainer_pt_utils import nested_concat

from trials.batching.errors import BatchCollapsed, CannotSplit, cannot_share
from trials.batching.gradients.gradient_cache import EncodedChunk, encode, join_chunks, loss_of
from trials.batching.gradients.loss_items import Loss
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.batch import Batch, MicroBatches, to_host
from trials.batching.microbatch.length_buckets import bucket_by_length
from trials.batching.microbatch.partition import partition_rows
from trials.batching.patching import replaced
from trials.batching.private_transformers import on_device
from trials.batching.sizing import exactness
from trials.batching.sizing.cost_model import evaluation_cost
from trials.batching.sizing.probe_samples import SAMPLE_ROWS
from trials.batching.sizing.size_finder import MicroBatchSizeFinder
from trials.batching.steps.eval_size import EvalSize
from trials.batching.steps.train import MAX_TRIES_AT_SMALLEST_SIZE
from trials.batching.team.group import Team

Prediction = tuple[Any, Any, Any]  # It holds the loss, the predictions and the labels.


class _Result(NamedTuple):
    rows: Sequence[int]
    output: Prediction
    items: float


@dataclass(eq=False)
class Evaluation:
    """Evaluates one dataset. `size_finder` is None if the Trainer has not trained."""

    loss: Loss
    guard: OomGuard
    size: EvalSize
    size_finder: MicroBatchSizeFinder | None
    exact_only: bool
    team: Team | None

    def __post_init__(self) -> None:
        self._trainer, finder = self.loss.trainer, self.size_finder
        # This is applied to each micro-batch, so that a whole batch's logits never have to fit at once.
        self._shrink_predictions = self._trainer.preprocess_logits_for_metrics
        status = None if finder is None else finder.exactness.status
        self._trim = finder is not None and status == "exact" and finder.exactness.trim
        self._cost = evaluation_cost(self.loss) if finder and finder.may_bucket else None
        self._check_rows = finder.samples.mixed if finder and status == "unsplittable" else None
        self._may_differ = status == "unsplittable" or (status is None and not self.loss.is_cached)
        self._totals: list[tuple[float, float]] = []
        self.is_approximate = False

    @property
    def mean_loss(self) -> float | None:
        return _mean(self._totals) if self._totals else None

    def predict(self, model: Any, inputs: Any, stock_step: Callable[[Any], Prediction]) -> Prediction:
        batch = self.loss.batch(inputs)
        own_rows = batch.shard(self.team.rank, self.team.size) if self.team else list(range(batch.rows))
        own_results = self._run_micro_batches(batch, own_rows, stock_step)
        results = self._with_other_ranks("the predictions", own_results)
        loss, predictions, labels = results[0].output
        if len(results) > 1:
            predictions, labels = _join(results, 1), _join(results, 2)
            if loss is not None and self.loss.is_cached:
                loss = self._cached_loss(model, batch, own_rows)
            elif loss is not None:
                loss = torch.tensor(_mean_loss(results))
        if loss is not None:
            self._totals.append((float(loss), sum(each.items for each in results)))
        if self._trainer.args.batch_eval_metrics:  # Such metrics expect tensors on the device, and keep none.
            return on_device(self._trainer, (loss, predictions, labels))
        return loss, predictions, labels

    def _run_micro_batches(
        self, batch: Batch, left: list[int], stock_step: Callable[[Any], Prediction]
    ) -> list[_Result]:
        results: list[_Result] = []
        single_row_failures = 0
        buckets = self._buckets(batch, left)
        while left:
            # The first micro-batch keeps its padding, so that the joined outputs are as wide as Trainer's.
            trim = self._trim and bool(results)
            rows = self._next_rows(batch, buckets[0], trim)
            split = MicroBatches(batch, [rows], trim)
            if self.size.lower_if_known_to_fail(*split.shape()):
                continue
            if len(rows) < batch.rows and self._may_differ:
                self._check_splitting(batch, len(rows), stock_step)
            outcome = self.guard.run(partial(self._run_rows, stock_step, split))
            if isinstance(outcome, OomFailure):
                single_row_failures = self._lower(split, single_row_failures)
                continue
            if len(buckets) > 1 and not results and not _can_be_joined(outcome, batch.width):
                self._cost, buckets = None, [left]
                continue
            if self.team is not None or not self._trainer.args.batch_eval_metrics:
                outcome = outcome._replace(output=to_host(outcome.output))
            results.append(outcome)
            left = sorted(set(left) - set(rows))
            buckets = [rest for bucket in buckets if (rest := sorted(set(bucket) - set(rows)))]
        return results

    def _buckets(self, batch: Batch, rows: list[int]) -> list[list[int]]:
        if self._cost is None or not self._cost.may_gain(len(rows), batch.width):
            return [rows]
        lengths, rows_at = batch.lengths(trim=True), self.size.rows_at
        plain = partition_rows(lengths, rows_at, rows)
        return bucket_by_length(plain, lengths, lengths, rows_at, self._cost) or [rows]

    def _with_other_ranks(self, purpose: str, own: list[Any]) -> list[Any]:
        return own if self.team is None else list(chain.from_iterable(self.team.exchange(purpose, own)))

    def _next_rows(self, batch: Batch, left: list[int], trim: bool) -> list[int]:
        if len(left) == batch.rows <= self.size.rows_at(batch.width):
            return left
        rows_at = self.size.rows_at if trim else lambda _: self.size.rows_at(batch.width)
        return partition_rows(batch.lengths(self._trim), rows_at, left)[0]

    def _run_rows(self, stock_step: Callable[[Any], Prediction], split: MicroBatches) -> _Result:
        rows = split.groups[0]
        inputs = split.batch.whole() if len(rows) == split.batch.rows else split.take(rows)
        items = self.loss.count_items(inputs)
        with replaced(self._trainer, "_evaluation_items", None if self.loss.has_custom_count else items):
            loss, predictions, labels = stock_step(inputs)
        if predictions is not None and self._shrink_predictions is not None:
            predictions = self._shrink_predictions(predictions, labels)
        return _Result(rows, (loss, predictions, labels), items)

    @torch.no_grad()
    def _cached_loss(self, model: Any, batch: Batch, own_rows: list[int]) -> torch.Tensor:
        def encode_all(split: MicroBatches) -> list[EncodedChunk]:
            return [(rows, encode(self._trainer, model, split.take(rows))) for rows in split.groups]

        def joint_loss(_: MicroBatches) -> torch.Tensor:
            return loss_of(self._trainer, model, join_chunks(self._trainer, chunks), batch.whole())

        own = to_host(self._until_it_fits(encode_all, batch, own_rows)) if own_rows else []
        chunks = self._with_other_ranks("the encodings", own)
        return self._until_it_fits(joint_loss, batch, range(batch.rows)).float().cpu()

    def _until_it_fits(self, work: Callable[[MicroBatches], Any], batch: Batch, rows: Sequence[int]) -> Any:
        single_row_failures = 0
        while True:
            groups = partition_rows(batch.lengths(self._trim), self.size.rows_at, rows)
            split = MicroBatches(batch, groups, self._trim)
            if any(self.size.lower_if_known_to_fail(*split.shape(each)) for each in split.groups):
                continue
            outcome = self.guard.run(partial(work, split))
            if not isinstance(outcome, OomFailure):
                return outcome
            single_row_failures = self._lower(split, single_row_failures)

    def _lower(self, split: MicroBatches, single_row_failures: int) -> int:
        rows, length = split.shape()
        self.size.lower(rows, length)
        single_row_failures += rows == 1
        if single_row_failures == MAX_TRIES_AT_SMALLEST_SIZE:
            cause = f"in evaluation: {self.guard.cause(nothing_fits=True)}"
            raise BatchCollapsed(0, self._trainer.min_batch_size, length, cause)
        return single_row_failures

    def _check_splitting(self, batch: Batch, fitting: int, stock_step: Callable[[Any], Prediction]) -> None:
        """Checks that splitting leaves the evaluation loss unchanged, as it does even with BatchNorm."""
        sample = self._check_rows or batch
        rows = min(sample.rows, SAMPLE_ROWS, self.size.rows_at(sample.width))
        while self.size.lower_if_known_to_fail(rows, sample.width):
            rows = self.size.rows_at(sample.width)
        tolerance = exactness.tolerance(self._trainer)
        if self._check_rows is not None:
            is_close = partial(math.isclose, rel_tol=tolerance / 10)
        else:  # Nothing speaks against this loss, and a trained model's may be little more than rounding.
            is_close = partial(math.isclose, rel_tol=tolerance, abs_tol=tolerance / 10)

        def mean_loss(groups: list[list[int]]) -> float:
            return _mean_loss(
                [self._run_rows(stock_step, MicroBatches(sample, [each], trim=False)) for each in groups]
            )

        def differs() -> bool:
            whole, split = mean_loss([list(range(rows))]), mean_loss(exactness.uneven_split(rows))
            if is_close(whole, split):
                return False
            # A loss that is random, or not a number, shows nothing.
            return is_close(whole, mean_loss([list(range(rows))]))

        # If two rows do not fit, the result of training's check decides.
        outcome = self.guard.run(differs) if rows > 1 else self._check_rows is not None
        if isinstance(outcome, OomFailure):
            self.size.lower(rows, sample.width)
            self._check_splitting(batch, fitting, stock_step)
            return
        self._may_differ = False
        if outcome and self.exact_only:
            evidence = "the evaluation loss changes when a batch is split"
            raise CannotSplit(batch.rows, fitting, evidence) if self.team is None else cannot_share(evidence)
        self.is_approximate = outcome


def _mean_loss(results: list[_Result]) -> float:
    return _mean([(float(each.output[0] or 0), each.items) for each in results])


def _mean(losses_and_items: list[tuple[float, float]]) -> float:
    counted = [(loss, items) for loss, items in losses_and_items if items]
    all_items = sum(items for _, items in counted)
    return sum(loss * items for loss, items in counted) / all_items if all_items else math.nan


def _can_be_joined(first: _Result, width: int) -> bool:
    """Returns whether all outputs are tensors by row, with tokens only on the axis that Trainer pads."""

    def is_plain(node: Any) -> bool:
        if isinstance(node, Mapping | list | tuple):
            return all(map(is_plain, node.values() if isinstance(node, Mapping) else node))
        return torch.is_tensor(node) and node.shape[:1] == (len(first.rows),) and width not in node.shape[2:]

    return all(each is None or is_plain(each) for each in first.output[1:])


def _join(results: list[_Result], field: int) -> Any:
    if results[0].output[field] is None:
        return None
    positions = torch.tensor([row for each in results for row in each.rows]).argsort()
    joined = reduce(nested_concat, (each.output[field] for each in results))
    return recursively_apply(lambda each: each[positions] if len(each) == len(positions) else each, joined)

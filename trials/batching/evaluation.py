"""Evaluation in passes of its own size, with a loss that does not depend on that size."""

import math
import sys
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import torch
from transformers.trainer_pt_utils import nested_concat

from trials.batching import exactness, gradient_cache
from trials.batching.attempts import Attempts, Shortage
from trials.batching.batch import Batch
from trials.batching.errors import BatchCollapsed, CannotSplit
from trials.batching.gradients import Loss, Parts
from trials.batching.settling import Sizer
from trials.batching.sizing import plan_passes
from trials.batching.step import TRIES_AT_THE_SMALLEST_SIZE
from trials.batching.untouched import replaced

Prediction = tuple[Any, Any, Any]  # loss, predictions, labels


class PassSize:
    """A budget of tokens for one pass, halved whenever it fails. It lasts over all evaluations."""

    def __init__(self) -> None:
        self._tokens = sys.maxsize
        self.rows: int | None = None  # at the length that last failed

    def rows_at(self, length: int) -> int:
        return max(1, self._tokens // length)

    def lower(self, rows: int, length: int) -> None:
        self._tokens = min(self._tokens, (rows + 1) // 2 * length)
        self.rows = self.rows_at(length)


class Evaluation:
    """One run over one data set."""

    def __init__(
        self, loss: Loss, attempts: Attempts, size: PassSize, sizer: Sizer | None, exact_only: bool
    ) -> None:
        self._loss = loss
        self._trainer = loss.trainer
        self._attempts = attempts
        self._size = size
        self._sizer = sizer
        self._exact_only = exact_only
        # Applied to each pass, so that a whole batch's logits never have to fit at once.
        self._shrink_predictions = self._trainer.preprocess_logits_for_metrics
        self._trim = sizer is not None and sizer.verdict.exactness == "exact" and sizer.verdict.trim
        self._may_differ = sizer is not None and sizer.verdict.exactness == "unsplittable"
        self._totals: list[tuple[float, float]] = []
        self.is_approximate = False

    @property
    def mean_loss(self) -> float | None:
        return _mean(self._totals) if self._totals else None

    def predict(self, model: Any, inputs: Any, stock_step: Callable[[Any], Prediction]) -> Prediction:
        batch = self._loss.batch(inputs)
        order: list[int] = []
        outputs: list[Prediction] = []
        items: list[float] = []

        def finish(rows: list[int], outcome: tuple[Prediction, float]) -> None:
            order.extend(rows)
            # Metrics that are updated batch by batch expect the device's tensors, and keep none.
            keep_on_device = self._trainer.args.batch_eval_metrics
            outputs.append(outcome[0] if keep_on_device else _map_tensors(outcome[0], _to_host))
            items.append(outcome[1])

        single_row_failures = 0
        while len(order) < batch.rows:
            # The first pass keeps its padding, so that the joined outputs are as wide as Trainer's own.
            trim = self._trim and bool(order)
            rows = self._next_rows(batch, order, trim)
            parts = Parts(batch, [rows], trim)
            if len(rows) < batch.rows:
                self._check_splitting(batch.rows, len(rows), stock_step)
            outcome = self._attempts.run(partial(self._run_pass, stock_step, parts))
            if isinstance(outcome, Shortage):
                single_row_failures = self._lower(parts, single_row_failures)
            else:
                finish(rows, outcome)
            del outcome
        if len(outputs) == 1:
            loss, predictions, labels = outputs[0]
        else:
            positions = torch.tensor(order).argsort()
            loss, predictions, labels = None, _join(outputs, 1, positions), _join(outputs, 2, positions)
            if outputs[0][0] is not None:
                loss = self._joined_loss(model, batch, [float(output[0]) for output in outputs], items)
        if loss is not None:
            self._totals.append((float(loss), sum(items)))
        return loss, predictions, labels

    def _next_rows(self, batch: Batch, done: list[int], trim: bool) -> list[int]:
        if not done and batch.rows <= self._size.rows_at(batch.width):
            return list(range(batch.rows))
        left = sorted(set(range(batch.rows)) - set(done))
        lengths = batch.lengths(self._trim)
        rows_at = self._size.rows_at if trim else lambda _: self._size.rows_at(batch.width)
        return [left[at] for at in plan_passes([lengths[row] for row in left], rows_at)[0]]

    def _run_pass(self, stock_step: Callable[[Any], Prediction], parts: Parts) -> tuple[Prediction, float]:
        rows = parts.passes[0]
        inputs = parts.batch.whole() if len(rows) == parts.batch.rows else parts.take(rows)
        items = self._loss.count_items(inputs)
        with replaced(self._trainer, "_evaluation_items", None if self._loss.has_own_count else items):
            loss, predictions, labels = stock_step(inputs)
        if predictions is not None and self._shrink_predictions is not None:
            predictions = self._shrink_predictions(predictions, labels)
        return (loss, predictions, labels), items

    def _joined_loss(self, model: Any, batch: Batch, losses: list[float], items: list[float]) -> torch.Tensor:
        if not self._loss.is_cached:
            return torch.tensor(_mean(list(zip(losses, items, strict=True))))
        single_row_failures = 0
        while True:
            parts = Parts(batch, plan_passes(batch.lengths(self._trim), self._size.rows_at), self._trim)
            loss = self._attempts.run(partial(gradient_cache.evaluation_loss, self._trainer, model, parts))
            if not isinstance(loss, Shortage):
                return loss.float().cpu()
            single_row_failures = self._lower(parts, single_row_failures)

    def _lower(self, parts: Parts, single_row_failures: int) -> int:
        rows, length = parts.current_shape()
        self._size.lower(rows, length)
        single_row_failures += rows == 1
        if single_row_failures == TRIES_AT_THE_SMALLEST_SIZE:
            cause = f"in evaluation: {self._attempts.cause(nothing_fits=True)}"
            raise BatchCollapsed(0, self._trainer.min_batch_size, length, cause)
        return single_row_failures

    def _check_splitting(self, batch_size: int, rows: int, stock_step: Callable[[Any], Prediction]) -> None:
        """A loss that cannot be split in training may still be split here, as with BatchNorm."""
        if not self._may_differ or self._sizer is None:
            return
        self._may_differ = False
        mixed = self._sizer.samples.mixed

        def mean_loss(passes: list[list[int]]) -> float:
            outcomes = [self._run_pass(stock_step, Parts(mixed, [each], trim=False)) for each in passes]
            return _mean([(float(output[0] or 0), items) for output, items in outcomes])

        whole, split = [list(range(mixed.rows))], exactness.uneven_passes(mixed.rows)
        closeness = exactness.tolerance(self._trainer) / 10
        same = self._attempts.run(lambda: math.isclose(mean_loss(whole), mean_loss(split), rel_tol=closeness))
        if same is True:
            return
        if self._exact_only:
            raise CannotSplit(batch_size, rows, "the evaluation loss changes when a batch is split")
        self.is_approximate = True


def _mean(losses_and_items: list[tuple[float, float]]) -> float:
    counted = [(loss, items) for loss, items in losses_and_items if items]
    all_items = sum(items for _, items in counted)
    return sum(loss * items for loss, items in counted) / all_items if all_items else math.nan


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)  # on the CPU too, where the copy is outside the limit


def _join(outputs: list[Prediction], field: int, positions: torch.Tensor) -> Any:
    if outputs[0][field] is None:
        return None
    joined = reduce(nested_concat, (output[field] for output in outputs))
    return _map_tensors(joined, lambda each: each[positions] if len(each) == len(positions) else each)


def _map_tensors(node: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(node, Mapping):
        return {key: _map_tensors(value, change) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_map_tensors(item, change) for item in node)
    return change(node) if isinstance(node, torch.Tensor) else node

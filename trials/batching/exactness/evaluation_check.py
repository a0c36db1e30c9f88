"""Finds the way to split an evaluation batch that gives the whole batch's loss and predictions."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from trials.batching.exactness.check import (
    NO_METHOD,
    Comparison,
    describe,
    fewer_rows,
    guess,
    hidden_coupling,
    methods_for,
    mixed_rows,
    shorter_rows,
    unsplittable,
)
from trials.batching.exactness.randomness import dropout_zeroed
from trials.batching.exactness.result import TOLERANCES, ExactnessResult
from trials.batching.gradients.loss_items import Loss
from trials.batching.gradients.own_metrics import OwnMetrics
from trials.batching.memory import oom
from trials.batching.memory.eval_size import EvalSize
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.batch import (
    IGNORED_LABEL,
    Batch,
    Method,
    MicroBatches,
    Path,
    tensors_in,
)
from trials.batching.microbatch.collated import natural, split_by
from trials.batching.microbatch.outputs import (
    ALONG_ROWS,
    ALONG_TOKENS,
    AVERAGED,
    SUMMED,
    Part,
    Prediction,
    joined,
    keys_of,
)
from trials.batching.state_snapshot import TrainerSnapshot, unlogged
from trials.batching.transfers import to_host

Predict = Callable[[Any], Prediction]
# A trained model's loss may be little more than rounding, so a smaller one is judged as if it were this.
MIN_LOSS = 0.1
MAX_FLIPPED = 0.5


@dataclass(eq=False)
class EvaluationCheck:
    """Checks samples that fit. `training` holds the verdict on the training loss, and its sample."""

    loss: Loss
    guard: OomGuard
    size: EvalSize
    own_metrics: OwnMetrics
    training: tuple[ExactnessResult, Batch] | None

    def run(self, batch: Batch, predict: Predict, must_split: bool) -> ExactnessResult:
        """Returns the verdict. A sample's error is raised only if the batch cannot run whole either."""
        self._must_split = must_split
        trainer, training = self.loss.trainer, self.training and self.training[0]
        if coupling := hidden_coupling(trainer):
            return unsplittable(batch, self.loss, coupling)
        with self.guard.memory.probing(), unlogged(trainer), dropout_zeroed(trainer):
            result = self._compare(mixed_rows(batch, self.loss), methods_for(batch, self.loss), predict)
            if self.training and self.training[0].status == "unsplittable":
                # The training sample holds the rarest labels, on which class weights show.
                rare = self.training[1]
                other = self._compare(rare, methods_for(rare, self.loss), predict) or (
                    None if result else training
                )
                if other is not None and other.status == "unsplittable":
                    return unsplittable(batch, self.loss, other.evidence)
        if result is not None and result.status != "unverified":
            return result
        if result is None and training is not None and training.status == "exact":
            # No join of outputs was checked, so this holds only where each example makes one row.
            is_by_row = training.method == "slice" and split_by(batch, "slice").is_splittable
            if is_by_row or (
                split_by(batch, training.method).is_splittable and not self._has_outputs(batch, predict)
            ):
                return replace(
                    training,
                    trim=training.method == "collate",
                    had_equal_lengths=False,
                    items_per_example=None,
                    even_inputs=(),
                )
        return result or guess(batch, self.loss, "two examples do not fit in evaluation")

    def _has_outputs(self, batch: Batch, predict: Predict) -> bool:
        start = TrainerSnapshot(self.loss.trainer)
        alone = self.guard.run(lambda: predict(natural(batch).take([0], trim=True)))
        start.restore()
        return isinstance(alone, OomFailure) or any(True for _ in tensors_in(alone[1:]))

    def _compare(self, mixed: Batch, methods: list[Method], predict: Predict) -> ExactnessResult | None:
        """Returns None if no two examples fit."""
        start = TrainerSnapshot(self.loss.trainer)
        samples = chain(fewer_rows(mixed, self.size.max_rows), shorter_rows(mixed, self.size.max_rows))
        for at, sample in enumerate(samples):
            if not self.size.may_fit(sample.rows, sample.width):
                continue
            comparison = _Comparison(self, sample, start, methods, lambda inputs: to_host(predict(inputs)))
            try:
                result = self.guard.run(comparison.run)
            except Exception as error:
                if oom.classify(error) is not None:
                    raise
                result = unsplittable(mixed, self.loss, f"a smaller batch raises {describe(error)}")
                if self._must_split and not at:
                    raise
                if at:  # A model need not take truncated examples.
                    continue
            finally:
                start.restore()
            if not isinstance(result, OomFailure):
                return result
            self.size.lower(sample.rows, sample.width)
        return None


class _Comparison(Comparison):
    def __init__(
        self,
        check: EvaluationCheck,
        batch: Batch,
        start: TrainerSnapshot,
        methods: list[Method],
        predict: Predict,
    ) -> None:
        super().__init__(check.loss, batch, start, methods)
        self._predict, self._own = predict, check.own_metrics
        training = check.training and check.training[0]
        self._first_rules = [training.rule] if training is not None and training.status == "exact" else []
        self._is_suspect = training is not None and training.status == "unsplittable"
        self._may_differ_at_padding = getattr(self.trainer, "ignores_padded_outputs", False)

    def run(self) -> ExactnessResult:
        whole = self.run_whole(self._predict_whole)
        self._own.names |= self.own_attributes
        result, evidence = self._search(whole)
        if result is None and self._differs(whole, self.run_whole(self._predict_whole)):
            whole = self.hold_still(self._predict_whole)  # The generator is one that no snapshot sees.
            result, evidence = self._search(whole)
            if result is None and self._differs(whole, self.run_whole(self._predict_whole)):
                return guess(
                    self.batch,
                    self.loss,
                    "the evaluation has randomness that cannot be held still",
                    self.methods,
                )
        return result or unsplittable(self.batch, self.loss, evidence)

    def _predict_whole(self) -> Prediction:
        return self._predict(self.batch.whole())

    def _search(self, whole: Prediction) -> tuple[ExactnessResult | None, str]:
        readings, evidence = self._own.read(), ""
        for split in self.ways():
            parts = self.run_split(partial(self._predict_parts, split))
            if parts is None:
                continue
            rule, error = self._rule(split, whole, parts)
            if error > (self.tolerance / 10 if self._is_suspect else self.tolerance):
                evidence = evidence or "the evaluation loss changes when a batch is split"
            elif (joins := self._joins(split, whole[1:], [part.output[1:] for part in parts], ())) is None:
                evidence = "the predictions change when a batch is split"
            else:
                self._compare_own_metrics(split, rule, readings)
                return replace(self.exact(split, rule), joins=joins), ""
        return None, evidence or self.failure or NO_METHOD

    def _predict_parts(self, split: MicroBatches) -> list[Part]:
        self._own.begin()
        parts = []
        for rows in split.groups:
            parts.append(Part(rows, self._predict(split.take(rows))))
            self._own.add(1)
        return parts

    def _compare_own_metrics(self, split: MicroBatches, rule: str, readings: Any) -> None:
        shares = self.distinct_rules(split, [rule])[rule]
        weights = shares if sum(shares) <= 1 + self.tolerance else map(len, split.groups)
        changes = zip(self._own.changes, weights, strict=True)
        self._own.changes = [change._replace(share=weight) for change, weight in changes]
        self._own.compare(readings)

    def _rule(self, split: MicroBatches, whole: Prediction, parts: list[Part]) -> tuple[str, float]:
        rules = self.distinct_rules(split, self._first_rules)
        # A gradient cache takes its loss over all encodings, and a loss that is no number shows nothing.
        if whole[0] is None or self.loss.is_cached or not math.isfinite(loss := float(whole[0])):
            return next(iter(rules)), 0

        def error_of(rule: str) -> float:
            pairs = zip(rules[rule], parts, strict=True)
            total = sum(share * float(part.output[0]) for share, part in pairs if share)
            return abs(total - loss) / max(abs(loss), MIN_LOSS) if math.isfinite(total) else 1

        return self.best_rule(rules, error_of)

    def _joins(
        self, split: MicroBatches, expected: Any, pieces: list[Any], path: Path
    ) -> dict[Path, int] | None:
        """Returns for each output the join that gives the whole batch's, or None if one has none."""
        if torch.is_tensor(expected):
            join = self._join(split, expected, pieces) if all(map(torch.is_tensor, pieces)) else None
            return None if join is None else {path: join}
        keys = list(keys_of(expected))
        if any(list(keys_of(each)) != keys for each in pieces):  # It is a list by example, or by image.
            is_list = all(isinstance(each, list | tuple) for each in (expected, *pieces))
            items = [item for each in pieces for item in each] if is_list else []
            if (
                len(items) != len(keys)
                or self._differs(expected, items)
                or (split.trim and split.batch.method == "slice")
            ):
                return None
            return {path: ALONG_ROWS}
        joins: dict[Path, int] = {}
        for key in keys:
            inner = self._joins(split, expected[key], [each[key] for each in pieces], (*path, key))
            if inner is None:
                return None
            joins |= inner
        return joins

    def _join(self, split: MicroBatches, expected: torch.Tensor, pieces: list[torch.Tensor]) -> int | None:
        if expected.ndim == 0:  # It belongs to the batch, as a count or a router's loss does.
            is_sum = math.isclose(float(sum(pieces)), float(expected), rel_tol=self.tolerance)
            return SUMMED if is_sum else AVERAGED
        is_sliced, rows = split.batch.method == "slice", split.batch.rows
        candidates = (ALONG_ROWS, ALONG_TOKENS, max(len(expected) // rows, ALONG_ROWS))
        errors = {each: _error(expected, pieces, each) for each in dict.fromkeys(candidates)}
        join = min(errors, key=errors.__getitem__)
        if errors[join] > (self.tolerance if expected.is_floating_point() else self._allowed_flips(split)):
            return None
        # Trimmed slices are regrouped by length, and must be put back in order row by row.
        if split.trim and is_sliced and (join != ALONG_ROWS or len(expected) != rows):
            return None
        # A metric could read the outputs at the padding, which trimming would remove.
        lacks_padding = join != ALONG_TOKENS and any(each.shape[1:] != expected.shape[1:] for each in pieces)
        return None if split.trim and lacks_padding and not self._may_differ_at_padding else join

    def _allowed_flips(self, split: MicroBatches) -> float:
        """Returns the share of argmax labels or generated tokens that may differ, as rounding flips some."""
        if split.trim and split.batch.method == "slice" and not self._may_differ_at_padding:
            return 0  # Keeping the padding costs only time.
        return MAX_FLIPPED if self.tolerance <= TOLERANCES["tf32"] else 1

    def _differs(self, one: Any, other: Any) -> bool:
        pairs = zip(tensors_in(one), tensors_in(other), strict=False)
        return any(
            _error(each[None], [again[None]], ALONG_ROWS)
            > (self.tolerance / 10 if each.is_floating_point() else MAX_FLIPPED)
            for each, again in pairs
        )


def _error(expected: torch.Tensor, pieces: Sequence[torch.Tensor], join: int) -> float:
    """Returns the relative error of the joined pieces, or for integers the share that is wrong."""
    try:
        got = joined(pieces, join)
    except (RuntimeError, IndexError):
        return math.inf
    if got.ndim != expected.ndim or len(got) != len(expected):
        return math.inf
    if expected.is_floating_point() and any(map(operator.gt, got.shape, expected.shape)):
        return math.inf
    shared = tuple(slice(min(sizes)) for sizes in zip(got.shape, expected.shape, strict=True))
    got, expected = got[shared], expected[shared]
    if not expected.is_floating_point():
        return float(((got != expected) & (got != IGNORED_LABEL)).sum()) / max(expected.numel(), 1)
    # Row by row, so that a large batch of logits is not copied.
    squares = torch.zeros(2)
    for row, expected_row in zip(got, expected, strict=True):
        kept = (row != IGNORED_LABEL) & expected_row.isfinite()
        squares += (
            torch.stack([(row - expected_row)[kept].float().norm(), expected_row[kept].float().norm()]) ** 2
        )
    error = float(squares[0] / squares[1].clamp(min=1e-12)) ** 0.5
    return error if math.isfinite(error) else math.inf

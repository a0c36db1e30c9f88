"""Holds what the checks of training and of evaluation share: their samples, and their search for a match."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

from trials.batching.exactness.randomness import StillDraws
from trials.batching.exactness.result import ExactnessResult, tolerance, usual_rounding
from trials.batching.gradients.loss_items import EXAMPLES, Loss
from trials.batching.memory import oom
from trials.batching.microbatch.batch import Batch, Method, MicroBatches, tensors_in
from trials.batching.microbatch.collated import natural, split_by
from trials.batching.microbatch.examples import truncated
from trials.batching.private_torch import SUBMODULES
from trials.batching.state_snapshot import GENERATORS, Attribute, TrainerSnapshot

Result = TypeVar("Result")

NO_METHOD = "the batch can be neither sliced nor collated again from its examples"
SAMPLE_ROWS = 8
TRUNCATED_SHARES = (1 / 4, 1 / 32)
# These rotary embeddings are scaled by the longest position in the batch.
_ROPE_BY_WIDTH = ("dynamic", "longrope")


def mixed_rows(batch: Batch, loss: Loss) -> Batch:
    """Returns a few examples that differ in length, labels and layout, with a short one first."""
    batch = natural(batch)
    lengths, rule = batch.lengths(trim=True), loss.usual_rule(batch.inputs)
    order = sorted(range(batch.rows), key=lambda row: sum(lengths[row]))
    kinds: dict[int, tuple[Any, ...]] = {}
    for row in order:
        is_sliced = batch.method == "slice"
        alone = batch.take([row], trim=False) if is_sliced else batch.singles and batch.singles[row]
        kinds[row] = (
            (loss.count(rule, alone, 1), *map(sum, loss.row_counts(alone).values())),
            *((each.shape[:1], each.item() if each.numel() == 1 else 0) for each in tensors_in(alone)),
        )
    counts = Counter(kinds.values())
    first_of = {kinds[row]: row for row in reversed(order)}
    by_rarity = sorted(first_of.values(), key=lambda row: (counts[kinds[row]], -sum(lengths[row])))
    by_layout = {tuple(shape for shape, _ in kinds[row][1:]): row for row in order}
    rows = [order[0], *list(by_layout.values())[:3], *by_rarity[:3], by_rarity[-1], *order[::-1]]
    return batch.subset(list(dict.fromkeys(rows))[:SAMPLE_ROWS], trim=False)


def fewer_rows(mixed: Batch, max_rows: int) -> Iterator[Batch]:
    mixed, rows = natural(mixed), min(mixed.rows, max_rows)
    while rows >= 2:
        yield mixed.subset(range(rows), trim=False)
        rows = 2 if rows == 3 else rows // 2


def shorter_rows(mixed: Batch, max_rows: int) -> Iterator[Batch]:
    """Yields ever smaller pairs of examples: the shortest two, and then truncated ones."""
    if min(mixed.rows, max_rows) < 2:
        return
    mixed = natural(mixed)
    lengths = [sum(each) for each in mixed.lengths(trim=True)]
    order = sorted(range(mixed.rows), key=lengths.__getitem__)
    # Two of one length could not tell a mean over tokens from a mean over examples.
    second = next((row for row in order if lengths[row] > lengths[order[0]]), order[1])
    yield mixed.subset([order[0], second], trim=True)
    pair = [mixed.items[row] for row in (order[0], order[-1])] if mixed.items else []
    for share in TRUNCATED_SHARES if pair else ():
        for keeps_end in (True, False):  # The labels may be at the end, or the padding.
            with suppress(Exception):  # The collator need not take such examples.
                yield mixed.of_items([truncated(example, share, keeps_end) for example in pair])


def uneven_split(rows: int) -> list[list[int]]:
    edges = sorted({0, 1, (rows + 2) // 2, rows})
    return [list(range(start, end)) for start, end in pairwise(edges)]


def guess(batch: Batch, loss: Loss, evidence: str, methods: list[Method] | None = None) -> ExactnessResult:
    """Returns the likeliest way to split a batch that could not be checked."""
    methods = methods_for(batch, loss) if methods is None else methods
    if not methods:
        return unsplittable(batch, loss, NO_METHOD)
    return ExactnessResult(
        "unverified", methods[0] == "collate", evidence, methods[0], loss.usual_rule(batch.inputs)
    )


def unsplittable(batch: Batch, loss: Loss, evidence: str, trim: bool = False) -> ExactnessResult:
    method = natural(batch).method
    trim = trim or method == "collate"
    return ExactnessResult("unsplittable", trim, evidence, method, loss.usual_rule(batch.inputs))


def hidden_coupling(trainer: Any) -> str:
    """Names a coupling of TRL's losses that no check shows while the model still equals its reference."""
    if getattr(trainer, "calculate_KL", False):
        return "KTO's estimate of the KL divergence is shared by the batch"
    if {"aot", "aot_unpaired"} & set(getattr(trainer, "loss_types", None) or ()):
        return "the AOT loss sorts the batch's rewards"
    return ""


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def methods_for(batch: Batch, loss: Loss) -> list[Method]:
    """Returns the ways of splitting that apply to the batch. A few of its examples may seem to allow more."""
    is_stacked = natural(batch).method == "slice"
    methods: list[Method] = ["slice", "collate"] if is_stacked else ["collate", "gather"]
    methods += ["slice rows"] if loss.is_cached else []
    found = [each for each in methods if split_by(batch, each).is_splittable]
    return [each for each in found if each != "collate" or not batch.collator.is_random]


def _reads_width(module: Any) -> bool:
    """Returns whether the padded width can change a result in ways that a few rows need not show."""
    # Sparse attention keeps the top scores, and `topk` breaks their ties differently at each width.
    picks_keys = type(module).__name__.endswith("Indexer") or hasattr(module, "keep_window_size")
    return picks_keys or getattr(module, "rope_type", None) in _ROPE_BY_WIDTH


class Comparison:
    """Runs a batch whole and split, each time from the same state and with the randomness held still."""

    def __init__(self, loss: Loss, batch: Batch, start: TrainerSnapshot, methods: list[Method]) -> None:
        self.methods = methods
        self.loss, self.batch, self.trainer = loss, batch, loss.trainer
        self.tolerance = tolerance(self.trainer)
        self.groups = uneven_split(batch.rows)
        self.failure = ""
        self.own_attributes: set[str] = set()
        self.pass_counters: list[Attribute] = []
        self._start = start
        self._draws: StillDraws | None = None
        self._distributions: set[Any] = set()
        self._depends_on_width = any(map(_reads_width, self.trainer.model.modules()))
        self._depends_on_width |= bool(
            loss.self_splitting
        )  # It takes the rows in their order, not by length.

    @property
    def is_random(self) -> bool:
        return self._draws is not None and self._draws.has_sampled_data

    def run_whole(self, work: Callable[[], Result]) -> Result:
        with self._from_the_start():
            result = work()
        # Replacing the draws slows every operator, so it waits until there are some.
        if self._draws is None and (self._note_changes() or self._start.has_sampled()):
            return self.hold_still(work)
        self._distributions = set() if self._draws is None else self._draws.distributions
        return result

    def hold_still(self, work: Callable[[], Result]) -> Result:
        self._start.restore()
        self._draws = self._draws or StillDraws(self.trainer)
        return self.run_whole(work)

    def run_split(self, work: Callable[[], Result]) -> Result | None:
        """Returns None, with the reason in `failure`, if the micro-batches cannot run as the batch did."""
        try:
            with self._from_the_start():
                result = work()
        except Exception as error:
            if oom.classify(error) is not None:
                raise
            self.failure = self.failure or f"a micro-batch raises {describe(error)}"
            return None
        if self._draws is not None and self._draws.distributions - self._distributions:
            self.failure = "the model's noise depends on the size of the batch"
            return None
        return result

    def ways(self) -> Iterator[MicroBatches]:
        """Yields each way to split the batch, the cheapest first."""
        lengths = natural(self.batch).lengths(trim=True)
        has_padding = any(sum(each) < natural(self.batch).width for each in lengths)
        for method in self.methods:
            batch = split_by(self.batch, method)
            for trim in (True, False) if batch.is_splittable else ():
                if method == "collate" and not trim:
                    continue
                # Noise and masks may be scaled by the width in ways that a gradient does not show.
                is_safe = not (self.is_random or self._depends_on_width)
                if not trim or (is_safe and (has_padding or method == "collate")):
                    yield MicroBatches(batch, self.groups, trim)

    def distinct_rules(self, split: MicroBatches, first: Iterable[str] = ()) -> dict[str, tuple[float, ...]]:
        """Returns the rules that weight these micro-batches differently, each with its weights."""
        parts = [(split.take(rows), len(rows)) for rows in split.groups]
        rules = self.loss.rules(self.batch.inputs)
        found: dict[tuple[float, ...], str] = {}
        for rule in [*(each for each in first if each in rules), *rules]:
            share_of = self.loss.shares(rule, split.batch)
            found.setdefault(tuple(share_of(*part) for part in parts), rule)
        return {rule: shares for shares, rule in found.items()}

    def best_rule(self, rules: Iterable[str], error_of: Callable[[str], float]) -> tuple[str, float]:
        """Returns the rule with the least error. A later one must be better by more than rounding."""
        best, least = "", math.inf
        for rule in rules:
            error = error_of(rule)
            if not best or error < least / 2:
                best, least = rule, error
            if least <= usual_rounding(self.tolerance) or least == math.inf:
                break
        return best, least

    def exact(self, split: MicroBatches, rule: str) -> ExactnessResult:
        batch = split.batch
        counts = {self.loss.count(rule, batch.take([row], split.trim), 1) for row in range(batch.rows)}
        is_tied = len(counts) == 1 and rule != EXAMPLES and rule == self.loss.usual_rule(batch.inputs)
        result = ExactnessResult("exact", split.trim, "", batch.method, rule, is_random=self.is_random)
        others = self.loss.row_counts(batch.inputs) if len(counts) == 1 else {}
        return replace(
            result,
            even_inputs=tuple(name for name, each in others.items() if len(set(each)) == 1),
            items_per_example=counts.pop() if is_tied and not self.loss.has_custom_count else None,
            had_equal_lengths=len(set(batch.lengths(trim=True))) == 1,
        )

    @contextmanager
    def _from_the_start(self) -> Iterator[None]:
        self._start.restore()
        with nullcontext() if self._draws is None else self._draws.held():
            yield

    def _note_changes(self) -> bool:
        """Notes what a pass has changed, and returns whether a module may have a generator of its own."""
        changed = self._start.changed()
        self.own_attributes |= {name for owner, name in changed if owner is self.trainer}
        self.pass_counters = [each for each in changed if self._start.has_counted(*each)]
        # BigBird swaps its attention for good once it sees a short batch.
        self._depends_on_width |= any(name == SUBMODULES for _, name in changed)
        return any(isinstance(vars(owner).get(name), GENERATORS) for owner, name in changed)

"""Runs a window of rows in passes of similar length, at the fastest size that fits."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from trials.batching.memory.oom_guard import OomFailure
from trials.inference.errors import RowTooLarge
from trials.inference.throughput import ThroughputTuner, band_of
from trials.inference.token_budget import TRIES_ALONE, TokenBudget, even_part, oom_guard_for

# A CPU without a limit is killed, not refused. So a large pass that outgrows all before it is counted.
UNCOUNTED_TOKENS = 4096
UNCOUNTED_GROWTH = 1.5


@dataclass(frozen=True, slots=True)
class Item:
    """What takes one row of a pass."""

    content: Any
    length: int
    kind: Hashable = ()  # only pieces of one kind share a pass, and those of kind None share none


class AdaptiveBatcher:
    """It keeps what it has learnt about speed and memory from one window to the next."""

    def __init__(self, model: Any, limit: int | None) -> None:
        self._attempts = oom_guard_for(model, limit)
        self._may_be_killed = limit is None and model.device.type == "cpu"
        self._budget = TokenBudget()
        self._pace = ThroughputTuner()
        self.rows_by_micro_batch_size: Counter[int] = Counter()

    @property
    def oom_count(self) -> int:
        return self._attempts.oom_count

    def run(
        self, pieces: Sequence[Item], work: Callable[[list[Any]], Sequence[Any]]
    ) -> Iterator[tuple[int, Any]]:
        """Each piece's index with its output or a RowTooLarge, in any order.

        `work` maps contents to outputs on the host, so that the device has finished when it returns.
        """
        groups: dict[tuple[int, Hashable], list[int]] = {}
        for index in sorted(range(len(pieces)), key=lambda index: -pieces[index].length):
            groups.setdefault((band_of(pieces[index].length), pieces[index].kind), []).append(index)
        with self._attempts.memory.limited():
            for (band, _), indices in groups.items():
                yield from self._run_group(pieces, indices, band, work)

    def _run_group(
        self, pieces: Sequence[Item], left: list[int], band: int, work: Callable[[list[Any]], Sequence[Any]]
    ) -> Iterator[tuple[int, Any]]:
        failures_alone = 0
        while left:
            longest = pieces[left[0]]
            most = 1 if longest.kind is None else self._budget.rows_at(longest.length)
            size = self._pace.size(band, most)
            rows = even_part(len(left), min(size, most))
            taken = [pieces[index] for index in left[:rows]]
            started = perf_counter()
            with self._guard(rows * longest.length):
                outcome = self._attempts.run(partial(work, [piece.content for piece in taken]))
            if not isinstance(outcome, OomFailure):
                tokens = sum(piece.length for piece in taken)
                self._pace.record(band, size, rows, tokens, perf_counter() - started)
                self._budget.worked(rows, longest.length)
                self.rows_by_micro_batch_size[rows] += rows
                yield from zip(left[:rows], outcome, strict=True)
            elif rows > 1:
                self._budget.failed(rows, longest.length)
                continue
            elif (failures_alone := failures_alone + 1) < TRIES_ALONE:
                continue
            else:
                inner = outcome.error  # generation has tried the row's beams in parts
                cause = inner.cause if isinstance(inner, RowTooLarge) else self._attempts.cause(True)
                yield left[0], RowTooLarge(left[0], longest.length, cause)
            left, failures_alone, outcome = left[rows:], 0, ()

    def _guard(self, tokens: int) -> AbstractContextManager[object]:
        is_new = tokens > max(UNCOUNTED_TOKENS, UNCOUNTED_GROWTH * self._budget.fits)
        return self._attempts.memory.probing() if self._may_be_killed and is_new else nullcontext()

"""Runs items in micro-batches of similar length, at the fastest size that fits."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from trials.batching.memory.oom_guard import OomFailure
from trials.batching.microbatch.partition import even_size
from trials.inference.errors import RowTooLarge
from trials.inference.throughput import ThroughputTuner, band_of
from trials.inference.token_budget import MAX_TRIES_ALONE, TokenBudget, oom_guard_for

# Without a limit, the kernel kills a CPU process that outgrows the RAM. So count each new largest size.
UNCOUNTED_TOKENS = 4096
UNCOUNTED_GROWTH = 1.5


@dataclass(frozen=True, slots=True)
class Item:
    """Holds the input for one row of a micro-batch."""

    content: Any
    length: int
    kind: Hashable = ()  # Only items of one kind share a micro-batch. Those of kind None run alone.


class AdaptiveBatcher:
    """Batches items, and keeps its measurements of speed and memory from one `run` to the next."""

    def __init__(self, model: Any, limit: int | None) -> None:
        self._guard = oom_guard_for(model, limit)
        self._may_be_killed = limit is None and model.device.type == "cpu"
        self._budget = TokenBudget()
        self._tuner = ThroughputTuner()
        self.rows_by_micro_batch_size: Counter[int] = Counter()

    @property
    def oom_count(self) -> int:
        return self._guard.oom_count

    def run(
        self, items: Sequence[Item], work: Callable[[list[Any]], Sequence[Any]]
    ) -> Iterator[tuple[int, Any]]:
        """Yields each item's index with its output or a RowTooLarge, in any order.

        `work` maps contents to outputs on the host, so that the device has finished when it returns.
        """
        groups: dict[tuple[int, Hashable], list[int]] = {}
        for index in sorted(range(len(items)), key=lambda index: -items[index].length):
            groups.setdefault((band_of(items[index].length), items[index].kind), []).append(index)
        with self._guard.memory.limited():
            for (band, _), indices in groups.items():
                yield from self._run_group(items, indices, band, work)

    def _run_group(
        self, items: Sequence[Item], left: list[int], band: int, work: Callable[[list[Any]], Sequence[Any]]
    ) -> Iterator[tuple[int, Any]]:
        failures_alone = 0
        while left:
            longest = items[left[0]]
            most = 1 if longest.kind is None else self._budget.rows_at(longest.length)
            size = self._tuner.size(band, most)
            rows = even_size(len(left), min(size, most))
            taken = [items[index] for index in left[:rows]]
            started = perf_counter()
            with self._ram_limit(rows * longest.length):
                outcome = self._guard.run(partial(work, [item.content for item in taken]))
            if not isinstance(outcome, OomFailure):
                tokens = sum(item.length for item in taken)
                self._tuner.record(band, size, rows, tokens, perf_counter() - started)
                self._budget.worked(rows, longest.length)
                self.rows_by_micro_batch_size[rows] += rows
                yield from zip(left[:rows], outcome, strict=True)
            elif rows > 1:
                self._budget.failed(rows, longest.length)
                continue
            elif (failures_alone := failures_alone + 1) < MAX_TRIES_ALONE:
                continue
            else:
                inner = outcome.error  # Generation may already have split the row's beams.
                cause = inner.cause if isinstance(inner, RowTooLarge) else self._guard.cause(True)
                yield left[0], RowTooLarge(left[0], longest.length, cause)
            left, failures_alone, outcome = left[rows:], 0, ()

    def _ram_limit(self, tokens: int) -> AbstractContextManager[object]:
        is_new = tokens > max(UNCOUNTED_TOKENS, UNCOUNTED_GROWTH * self._budget.fits)
        return self._guard.memory.probing() if self._may_be_killed and is_new else nullcontext()

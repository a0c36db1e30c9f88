"""Tries activation checkpointing when too few rows fit, or measures what it would reach."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from trials.batching.errors import BatchCollapsed, CannotSplit
from trials.batching.exactness.check import describe
from trials.batching.exactness.checkpointing_check import changes_gradient
from trials.batching.exactness.gradient_check import NO_MEMORY
from trials.batching.memory import oom
from trials.batching.memory.checkpointing import ActivationCheckpointing
from trials.batching.memory.oom_guard import MAX_CAUSE_LENGTH
from trials.batching.microbatch.batch import Batch
from trials.batching.patching import replaced
from trials.batching.sizing.size_finder import MicroBatchSizeFinder

Shortage = BatchCollapsed | CannotSplit

# Beyond the rows that a run needs, a probe for advice alone has at most this many weights times tokens.
ADVICE_BUDGET_ON_CPU, ADVICE_BUDGET_ON_ACCELERATOR = 10**11, 10**14
WITH_CHECKPOINTING = "That is with activation checkpointing"
NO_GAIN = "activation checkpointing fits no more rows"


class _NoHelp(Exception):
    pass


class Rescue:
    """Stands between a run and its collapse. In a team each rank has its own, as it has its own sizes."""

    def __init__(self, finder: MicroBatchSizeFinder, is_allowed: bool) -> None:
        self.finder = finder
        self.has_rescued = False
        self._is_allowed = is_allowed
        self._trainer = trainer = finder.gradients.loss.trainer
        self._checkpointing = ActivationCheckpointing(trainer.model, trainer.args.device)
        self._until_the_end = ExitStack()

    def close(self) -> None:
        """Leaves the model as it was given."""
        self._until_the_end.close()

    def needs_check(self, batch: Batch) -> bool:
        """Adds the check that lacked memory before the rescue. Ranks check together, rescued or not."""
        finder = self.finder
        may_fit_now = self.has_rescued if finder.devices == 1 else self._is_allowed
        was_skipped = finder.exactness.evidence == NO_MEMORY and not finder.rechecks and batch.rows > 1
        return (may_fit_now and was_skipped) or finder.needs_check(batch)

    def find_size(self, batch: Batch) -> None:
        self.run(partial(self.finder.find_size, batch), batch, is_late=False)

    def run(self, resize: Callable[[], None], batch: Batch, is_late: bool) -> bool:
        """Calls `resize`, and returns whether the run had to be rescued. `is_late` means after an OOM."""
        try:
            resize()
            return False
        except (BatchCollapsed, CannotSplit) as error:
            shortage = error
        traceback.clear_frames(shortage.__traceback__)  # They may hold the last probe's tensors.
        finder, capacity = self.finder, self.finder.capacity
        is_about_weights = isinstance(shortage, BatchCollapsed) and shortage.length is None
        will_shrink = isinstance(shortage, CannotSplit) and finder.splitting == "never"
        if is_about_weights or capacity.rows >= finder.max_rows or (will_shrink and not self._is_allowed):
            raise shortage
        if self._checkpointing.is_on:
            raise _with_note(shortage, WITH_CHECKPOINTING)
        try:
            if not self._checkpointing.is_supported:
                raise _NoHelp("the model does not support activation checkpointing")
            if self._is_allowed:
                self._rescue(batch, is_late)
                return True
            note = self._advice(batch, is_late)
        except _NoHelp as reason:
            finder.capacity = capacity
            note = f"memory.rescue {'did' if self._is_allowed else 'would'} not help: {reason}"
        raise _with_note(shortage, note)

    def _rescue(self, batch: Batch, is_late: bool) -> None:
        finder, without = self.finder, self.finder.capacity.rows
        self._check_gradient()
        with ExitStack() as stack:
            stack.enter_context(self._checkpointed())
            try:
                with self._trying():
                    finder.find_size(batch, is_late)
            except (BatchCollapsed, CannotSplit) as shortage:
                if finder.capacity.rows <= without:
                    raise _NoHelp(NO_GAIN) from None
                raise _with_note(shortage, WITH_CHECKPOINTING) from None
            self.has_rescued, self._until_the_end = True, stack.pop_all()

    def _advice(self, batch: Batch, is_late: bool) -> str:
        finder, guard = self.finder, self.finder.guard
        needed = finder.floor if finder.may_split or finder.splitting == "never" else finder.share
        least = finder.capacity.rows + 1
        upper = min(max(least, needed, self._affordable_rows()), finder.share, finder.max_rows)

        def reach(most: int) -> int:
            with self._checkpointed(), self._trying():
                rows = finder.rows_that_fit(batch, least, most, is_late)
            if rows < least:
                raise _NoHelp(NO_GAIN)
            return rows

        with replaced(guard, "oom_count", guard.oom_count):  # These errors are not the run's.
            reach(least)
            self._check_gradient()
            rows = reach(upper)
        bound = "only " if rows < needed else "at least " if rows == upper else ""
        return f"With memory.rescue: true, {bound}{rows} {'row' if rows == 1 else 'rows'} would fit"

    def _affordable_rows(self) -> int:
        is_cpu = self._trainer.args.device.type == "cpu"
        weights = sum(each.numel() for each in self._trainer.model.parameters())
        per_row = max(weights * self.finder.samples.typical.width, 1)
        return (ADVICE_BUDGET_ON_CPU if is_cpu else ADVICE_BUDGET_ON_ACCELERATOR) // per_row

    def _check_gradient(self) -> None:
        finder = self.finder
        with self._trying():
            is_changed = changes_gradient(
                self._checkpointing, finder.gradients, finder.guard, finder.samples.mixed, finder.max_rows
            )
        if is_changed:
            raise _NoHelp("activation checkpointing changes this model's gradient")

    @contextmanager
    def _checkpointed(self) -> Iterator[None]:
        with self._checkpointing.turned_on(), replaced(self.finder.measurements, "is_checkpointed", True):
            yield

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Restores the run's state, also if the model raises an error under checkpointing."""
        failure = ""
        with self.finder.restoring_state():
            try:
                yield
            except Exception as error:
                if isinstance(error, Shortage) or oom.classify(error) is not None:
                    raise
                self.finder.gradients.drop()
                failure = " ".join(describe(error).split())[:MAX_CAUSE_LENGTH].rstrip(".")
        if failure:
            raise _NoHelp(f"activation checkpointing raises {failure}")


def _with_note(shortage: Shortage, note: str) -> Shortage:
    return replace(shortage, rescue=note).with_traceback(shortage.__traceback__)

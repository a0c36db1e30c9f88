"""The processes that run one trial together.

All communication starts with an exchange of messages. A rank that fails sends its error in place of its next
message, so the others raise wherever they are waiting, and the team is still in step afterwards.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.distributed import Store

from trials.batching.errors import BatchCollapsed, CannotSplit, TeammateFailed
from trials.batching.team.collectives import Collectives

_FAILURE = "failure"
# Marks an error that every rank has heard of.
_SHARED = "shared_with_team"


class Team:
    """Joins `size` processes, each of which makes its own Team on the same store.

    It waits for the others for as long as the store's timeout. Every rank must then call the same methods
    in the same order.
    """

    def __init__(self, rank: int, size: int, store: Store, device: torch.device | str) -> None:
        if not 0 <= rank < size:
            raise ValueError(f"rank must be 0 or more, and under the team's size of {size}, not {rank}.")
        self.rank, self.size, self.device = rank, size, torch.device(device)
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"A team works on CUDA and on the CPU, not on {self.device.type}.")
        self._links: Collectives | None = Collectives(rank, size, store, self.device)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's picklable value, on every rank."""
        return self.exchange("a broadcast", value if self.rank == 0 else None)[0]

    def exchange(self, purpose: str, value: Any) -> list[Any]:
        """Every rank's picklable value. `purpose` shows that all have come to the same point."""
        messages = self._gather(purpose, value)
        failures = [sent for said, sent in messages if said == _FAILURE]
        if failures:
            raise _shared(_most_severe(failures))
        if any(said != purpose for said, _ in messages):
            places = "; ".join(f"rank {rank} is at {said}" for rank, (said, _) in enumerate(messages))
            raise _shared(RuntimeError(f"The ranks are out of step: {places}. All must make the same calls."))
        return [sent for _, sent in messages]

    def add_up(self, purpose: str, tensors: Sequence[torch.Tensor], note: Any) -> list[Any]:
        """Sums each tensor over the ranks, in place, and returns every rank's note."""
        notes = self.exchange(purpose, note)
        with self._linked() as links:
            links.add_up(tensors)
        return notes

    def copy_from_first(self, purpose: str, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrites each tensor with rank 0's."""
        layouts = self.exchange(purpose, [(tuple(each.shape), str(each.dtype)) for each in tensors])
        if any(layout != layouts[0] for layout in layouts):
            raise _shared(ValueError(f"The ranks differ in the shapes of {purpose}. Build one model on all."))
        with self._linked() as links:
            links.copy_from_first(tensors)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all."""
        try:
            yield
        except BaseException as error:
            if self._links is not None and not hasattr(error, _SHARED):
                self._announce(error)
            raise
        self.exchange("the end of a joint block", None)

    def close(self) -> None:
        """Leaves the team. Ranks that still wait for this one raise."""
        links, self._links = self._links, None
        if links is not None:
            links.close()

    def _announce(self, error: BaseException) -> None:
        is_memory = isinstance(error, BatchCollapsed | CannotSplit)
        own = error if is_memory else TeammateFailed(self.rank, f"{type(error).__name__}: {error}")
        _shared(error)
        failures = [own]
        with suppress(TeammateFailed):  # this rank's own error says more than a lost connection
            failures = [sent for said, sent in self._gather(_FAILURE, own) if said == _FAILURE]
        # Callers act on these two, as by starting over with a smaller batch, so all must get the same one.
        if is_memory and vars(gravest := _shared(_most_severe(failures))) != vars(error):
            raise gravest from None

    def _gather(self, purpose: str, value: Any) -> list[tuple[str, Any]]:
        message = pickle.dumps((purpose, value))
        with self._linked() as links:
            messages = links.gather(message)
        return [pickle.loads(each) for each in messages]

    @contextmanager
    def _linked(self) -> Iterator[Collectives]:
        if self._links is None:
            raise TeammateFailed(None, "the team is closed")
        try:
            yield self._links
        except BaseException as error:
            self.close()  # which wakes the ranks that wait for this one
            if isinstance(error, RuntimeError):
                raise TeammateFailed(None, str(error)) from error
            raise


def _most_severe(failures: list[Any]) -> BaseException:
    """An error before a collapse before a refusal, and of those, the one with the fewest rows."""

    def order(failure: Any) -> tuple[int, int]:
        if isinstance(failure, BatchCollapsed):
            return 1, failure.settled_batch_size
        return (2, failure.rows_that_fit) if isinstance(failure, CannotSplit) else (0, 0)

    return min(failures, key=order)


def _shared(error: BaseException) -> BaseException:
    setattr(error, _SHARED, True)
    return error

"""Coordinates the processes that run one trial together.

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
# This attribute marks an error that every rank has received.
_SHARED = "shared_with_team"


class Team:
    """Joins processes that train as one. Each makes its own Team, then all make the same calls in order.

    Args:
        rank: This process's number, from 0.
        size: The number of processes.
        store: A store that all of them share. Its timeout bounds the wait for the others to join.
        device: This process's device. Tensors go over NCCL on CUDA, and over gloo on the CPU.
    """

    def __init__(self, rank: int, size: int, store: Store, device: torch.device | str) -> None:
        if not 0 <= rank < size:
            raise ValueError(f"rank must be 0 or more, and under the team's size of {size}, not {rank}.")
        self.rank, self.size, self.device = rank, size, torch.device(device)
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"A team works on CUDA and on the CPU, not on {self.device.type}.")
        self._collectives: Collectives | None = Collectives(rank, size, store, self.device)

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value on every rank.

        Args:
            value: Any picklable value. Those of the other ranks are ignored.
        """
        return self.exchange("a broadcast", value if self.rank == 0 else None)[0]

    def exchange(self, purpose: str, value: Any) -> list[Any]:
        """Returns every rank's value, in the order of the ranks.

        Args:
            purpose: A name for this point of the program. All ranks raise if theirs differ.
            value: Any picklable value.
        """
        messages = self._gather(purpose, value)
        failures = [sent for said, sent in messages if said == _FAILURE]
        if failures:
            raise _shared(_most_severe(failures))
        if any(said != purpose for said, _ in messages):
            places = "; ".join(f"rank {rank} is at {said}" for rank, (said, _) in enumerate(messages))
            raise _shared(RuntimeError(f"The ranks are out of step: {places}. All must make the same calls."))
        return [sent for _, sent in messages]

    def add_up(self, purpose: str, tensors: Sequence[torch.Tensor], note: Any) -> list[Any]:
        """Sums each tensor over the ranks (an all-reduce), and returns every rank's note.

        Args:
            purpose: A name for this point of the program, as in `exchange`.
            tensors: The tensors to sum in place.
            note: Any picklable value to send along.
        """
        notes = self.exchange(purpose, note)
        with self._connected() as collectives:
            collectives.all_reduce(tensors)
        return notes

    def copy_from_first(self, purpose: str, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrites each tensor with rank 0's (a broadcast).

        Args:
            purpose: A name for this point of the program, as in `exchange`.
            tensors: The tensors to overwrite. Their shapes and dtypes must be the same on all ranks.
        """
        layouts = self.exchange(purpose, [(tuple(each.shape), str(each.dtype)) for each in tensors])
        if any(layout != layouts[0] for layout in layouts):
            raise _shared(ValueError(f"The ranks differ in the shapes of {purpose}. Build one model on all."))
        with self._connected() as collectives:
            collectives.broadcast(tensors)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes a block raise on all ranks if it raises on one."""
        try:
            yield
        except BaseException as error:
            if self._collectives is not None and not hasattr(error, _SHARED):
                self._announce(error)
            raise
        self.exchange("the end of a joint block", None)

    def close(self) -> None:
        """Leaves the team. Ranks that still wait for this one raise."""
        collectives, self._collectives = self._collectives, None
        if collectives is not None:
            collectives.close()

    def _announce(self, error: BaseException) -> None:
        is_memory = isinstance(error, BatchCollapsed | CannotSplit)
        own = error if is_memory else TeammateFailed(self.rank, f"{type(error).__name__}: {error}")
        _shared(error)
        failures = [own]
        with suppress(TeammateFailed):  # This rank's own error says more than a lost connection.
            failures = [sent for said, sent in self._gather(_FAILURE, own) if said == _FAILURE]
        # Callers act on these two, as by starting over with a smaller batch, so all must get the same one.
        if is_memory and vars(worst := _shared(_most_severe(failures))) != vars(error):
            raise worst from None

    def _gather(self, purpose: str, value: Any) -> list[tuple[str, Any]]:
        message = pickle.dumps((purpose, value))
        with self._connected() as collectives:
            messages = collectives.gather(message)
        return [pickle.loads(each) for each in messages]

    @contextmanager
    def _connected(self) -> Iterator[Collectives]:
        if self._collectives is None:
            raise TeammateFailed(None, "the team is closed")
        try:
            yield self._collectives
        except BaseException as error:
            self.close()  # This wakes the ranks that wait for this one.
            if isinstance(error, RuntimeError):
                raise TeammateFailed(None, str(error)) from error
            raise


def _most_severe(failures: list[Any]) -> BaseException:
    """Prefers any other error to BatchCollapsed, that to CannotSplit, and then the one with fewest rows."""

    def order(failure: Any) -> tuple[int, int]:
        if isinstance(failure, BatchCollapsed):
            return 1, failure.settled_batch_size
        return (2, failure.rows_that_fit) if isinstance(failure, CannotSplit) else (0, 0)

    return min(failures, key=order)


def _shared(error: BaseException) -> BaseException:
    setattr(error, _SHARED, True)
    return error

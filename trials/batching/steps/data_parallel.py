"""One rank's part of a step: the gradient of the rows that are dealt to it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from trials.batching.gradients import gradient_cache
from trials.batching.gradients.accumulation import Gradients
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.batch import Batch, map_tensors, to_host
from trials.batching.microbatch.partition import shard_rows
from trials.batching.sizing.size_finder import MicroBatchSizeFinder
from trials.batching.state_snapshot import seeded
from trials.batching.steps.train import Step
from trials.batching.team.group import Team


class TeamStep(Step):
    """A rank that runs out of memory redoes its rows alone."""

    def __init__(
        self,
        number: int,
        gradients: Gradients,
        attempts: OomGuard,
        size_finder: MicroBatchSizeFinder,
        team: Team,
    ) -> None:
        super().__init__(number, gradients, attempts, size_finder)
        self.was_split = True
        self._team = team
        self._trainer = gradients.loss.trainer
        gradient_cache.enter_training_mode(self._trainer, gradients.model)  # this rank may run no pass

    def _add_one(self, batch: Batch, num_items: Any) -> torch.Tensor:
        rows = self._own_rows(batch)
        if not rows:
            return torch.zeros(())
        with self._random_stream(self._team.rank):
            return self._gradients.add_split(self._plan(batch, rows), num_items)

    def _own_rows(self, batch: Batch) -> list[int]:
        return shard_rows(batch.lengths(trim=True), self._team.size)[self._team.rank]

    def _random_stream(self, owner: int | str) -> AbstractContextManager[None]:
        """Needs no saved state to resume, and keeps the data's generators equal on all ranks."""
        args = self._trainer.args
        return seeded(args.device, f"{args.seed} {owner} {self.number} {self._added}")


class CachedTeamStep(TeamStep):
    """Gradient caching over the encodings of all ranks.

    Smaller passes draw other dropout masks, and so give other encodings. The other ranks' gradients rest on
    those, so here all ranks redo the step when one runs out of memory.
    """

    def _finish(self) -> torch.Tensor:
        while self._added < len(self._batches):
            loss = self._add_jointly(*self._batches[self._added])
            if loss is not None:
                self._added += 1
        assert loss is not None
        return loss

    def _add_jointly(self, batch: Batch, num_items: Any) -> torch.Tensor | None:
        rows = self._own_rows(batch)
        trainer, model, rank = self._trainer, self._gradients.model, self._team.rank
        cached: gradient_cache.CachedPasses | None = None

        def encode() -> list[gradient_cache.EncodedChunk]:
            nonlocal cached
            if not rows:
                return []
            cached = gradient_cache.CachedPasses(trainer, model, self._plan(batch, rows))
            with self._random_stream(rank):
                return map_tensors(cached.encode(), to_host)

        def backward(pieces: list[gradient_cache.EncodedChunk]) -> float:
            if cached is None:
                return 0.0
            # Every rank takes the same loss. It counts once, as does the gradient of its own parameters.
            with self._random_stream("all"), self._gradients.in_passes():
                loss = cached.backward(pieces, self._gradients.cached_weight(num_items), owns_loss=rank == 0)
            return float(loss) if rank == 0 else 0.0

        encoded = self._on_all_ranks("the encodings", encode)
        if encoded is None:
            return None
        pieces = [piece for each in encoded for piece in each]
        losses = self._on_all_ranks("the cached gradient", partial(backward, pieces))
        return None if losses is None else torch.tensor(losses[rank])

    def _on_all_ranks(self, purpose: str, work: Callable[[], Any]) -> list[Any] | None:
        """Every rank's result, or None if the step starts over."""
        outcome = self._attempts.run(work)
        if isinstance(outcome, OomFailure):
            self._start_over(outcome)
            outcome = None
        outcomes = self._team.exchange(purpose, outcome)
        if all(each is not None for each in outcomes):
            return outcomes
        self._forget_progress()
        return None

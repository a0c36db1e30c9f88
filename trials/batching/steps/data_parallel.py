"""Computes one rank's part of a step: the gradient of its shard of the batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from trials.batching.gradients.gradient_cache import EncodedChunk, GradientCache, enter_training_mode
from trials.batching.memory.oom_guard import OomFailure
from trials.batching.microbatch.batch import Batch
from trials.batching.microbatch.collated import split_by
from trials.batching.sizing.rescue import Rescue
from trials.batching.state_snapshot import seeded
from trials.batching.steps.train import Step
from trials.batching.team.trainer_sync import TrainerSync
from trials.batching.transfers import to_host


class TeamStep(Step):
    """Runs this rank's rows. A rank that runs out of memory redoes them alone."""

    def __init__(self, number: int, rescue: Rescue, sync: TrainerSync) -> None:
        super().__init__(number, rescue)
        self._sync, self._team = sync, sync.team
        self._trainer = self._gradients.loss.trainer
        enter_training_mode(self._trainer, self._gradients.model)  # This rank may get no rows.

    def add(self, batch: Batch, num_items: Any) -> torch.Tensor:
        # All ranks have the same batch and verdict, so they come to this check together.
        if self._rescue.needs_check(batch):
            self._forget_progress()
            self._check_again(batch)
        self.statuses.add(self._finder.exactness.status)
        return super().add(batch, num_items)

    def _needs_check(self, batch: Batch) -> bool:
        return False

    def _agree(self) -> None:
        self._sync.agree(self._finder)

    def _add_one(self, batch: Batch, num_items: Any) -> torch.Tensor:
        self._gradients.own_metrics.begin()
        if not (rows := self._own_rows(batch)):
            return torch.zeros(())
        with self._random_stream(self._team.rank):
            return self._add_split(self._plan(batch, rows), num_items)

    def _own_rows(self, batch: Batch) -> list[int]:
        return split_by(batch, self._finder.exactness.method).shard(self._team.rank, self._team.size)

    def _random_stream(self, owner: int | str) -> AbstractContextManager[None]:
        """Seeds by step and owner, which needs no saved state and keeps the data's generators in sync."""
        args = self._trainer.args
        return seeded(args.device, f"{args.seed} {owner} {self.number} {self._added}")


class CachedTeamStep(TeamStep):
    """Caches gradients over the encodings of all ranks.

    Smaller micro-batches sample other dropout masks, and so give other encodings. The other ranks' gradients
    depend on those, so all ranks redo the step when one runs out of memory.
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
        cached: GradientCache | None = None

        def encode() -> list[EncodedChunk]:
            nonlocal cached
            if not rows:
                return []
            cached = GradientCache(trainer, model, self._plan(batch, rows))
            with self._random_stream(rank):
                return to_host(cached.encode())

        def backward(chunks: list[EncodedChunk]) -> float:
            if cached is None:
                return 0.0
            # Every rank computes the same loss. It counts once, as does its own parameters' gradient.
            with self._random_stream("all"), self._gradients.accumulating():
                loss = cached.backward(chunks, self._gradients.cached_weight(num_items), owns_loss=rank == 0)
            return float(loss) if rank == 0 else 0.0

        encoded = self._on_all_ranks("the encodings", encode)
        if encoded is None:
            return None
        chunks = [chunk for each in encoded for chunk in each]
        losses = self._on_all_ranks("the cached gradient", partial(backward, chunks))
        return None if losses is None else torch.tensor(losses[rank])

    def _on_all_ranks(self, purpose: str, work: Callable[[], Any]) -> list[Any] | None:
        """Returns every rank's result, or None if the step starts over."""
        outcome = self._guard.run(work)
        if isinstance(outcome, OomFailure):
            self._start_over(outcome)
            outcome = None
        outcomes = self._team.exchange(purpose, outcome)
        if all(each is not None for each in outcomes):
            return outcomes
        self._forget_progress()
        return None

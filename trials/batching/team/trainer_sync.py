"""Keeps the Trainers of a team in sync. Each acts as if it were alone, and loads the whole batch."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trials.batching.errors import BatchCollapsed, CannotSplit
from trials.batching.gradients.accumulation import Gradients
from trials.batching.microbatch.batch import tensors_in, to_host
from trials.batching.private_transformers import on_device
from trials.batching.sizing.exactness import ExactnessResult
from trials.batching.team.group import Team
from trials.batching.team.stats import BatchingStats, of_team

_STATUS_PRIORITY = ("unsplittable", "exact", "unverified")


class TrainerSync:
    def __init__(self, team: Team, trainer: Any, local_stats: Callable[[], BatchingStats]) -> None:
        if team.device.type != trainer.args.device.type:
            raise ValueError(f"The team is on {team.device}, but the Trainer is on {trainer.args.device}.")
        self.team = team
        self.stats: BatchingStats | None = None  # These are as of the last exchange.
        self._trainer = trainer
        self._local_stats = local_stats

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            with self.team.together():
                yield
        except (BatchCollapsed, CannotSplit):  # Every rank has raised the same error.
            self._exchange_stats()
            raise
        self._exchange_stats()

    def share_weights(self) -> None:
        model, optimizer = self._trainer.model, self._trainer.optimizer
        optimized = [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]
        tensors = dict.fromkeys([*model.parameters(), *model.buffers(), *optimized])
        self.team.copy_from_first("the weights", list(tensors))

    def same_batch(self, inputs: Any, num_items: Any = None) -> tuple[Any, Any]:
        """Returns rank 0's batch. It is sent only if the batches differ, as with an unseeded collator."""
        if len(set(self.team.exchange("a batch", _fingerprint(inputs)))) == 1:
            return inputs, num_items
        own = to_host((inputs, num_items)) if self.team.rank == 0 else None
        return on_device(self._trainer, self.team.broadcast(own))

    def agree(self, result: ExactnessResult) -> ExactnessResult:
        """Returns the most informative result. A rank with less memory may have checked fewer rows."""
        results = self.team.exchange("the exactness check", result)
        return min(results, key=lambda each: (_STATUS_PRIORITY.index(each.status), each.trim))

    def all_reduce(self, loss: torch.Tensor, gradients: Gradients, buffers_change: bool) -> torch.Tensor:
        """Returns the whole batch's loss. After a step's last batch, it also sums the ranks' gradients."""
        parameters = gradients.parameters() if self._trainer.accelerator.sync_gradients else []
        unused = {at for at, parameter in enumerate(parameters) if parameter.grad is None}
        note = float(loss), unused, buffers_change, self._local_stats()
        notes = self.team.add_up("a training step", [_dense_gradient(each) for each in parameters], note)
        losses, unused_by_rank, changes, stats = zip(*notes, strict=True)
        for at in set.intersection(*unused_by_rank):
            parameters[at].grad = None  # A zero would still decay the weight and update its momentum.
        self.stats = of_team(stats)
        if any(changes):
            self.team.copy_from_first("the buffers", list(gradients.model.buffers()))
        return torch.tensor(sum(losses), device=self._trainer.args.device)

    def _exchange_stats(self) -> None:
        self.stats = of_team(self.team.exchange("the sizes", self._local_stats()))


def _dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
    return parameter.grad


def _fingerprint(inputs: Any) -> int:
    checksum = 0
    for tensor in tensors_in(inputs):
        checksum = zlib.crc32(str(tensor.shape).encode(), checksum)
        flat = tensor.detach().to_dense().cpu().contiguous().view(-1)
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum

"""Keeps the Trainers of a team in sync. Each acts as if it were alone, and loads the whole batch."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import send_to_device

from trials.batching.errors import BatchCollapsed, CannotSplit, cannot_share
from trials.batching.exactness.result import most_informative
from trials.batching.gradients.accumulation import Gradients
from trials.batching.microbatch.batch import Batch, tensors_in
from trials.batching.sizing.size_finder import MicroBatchSizeFinder
from trials.batching.team.group import Team
from trials.batching.team.stats import BatchingStats, of_team
from trials.batching.transfers import host_copy, to_host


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

    def same_batch(self, batch: Batch, num_items: Any = None) -> tuple[Batch, Any]:
        """Returns rank 0's batch. It is sent only if the batches differ, as with an unseeded collator."""
        if len(set(self.team.exchange("a batch", _fingerprint(batch.inputs)))) == 1:
            return batch, num_items
        source = batch.source
        own = (
            (to_host((batch.inputs, num_items)), source and source.examples) if self.team.rank == 0 else None
        )
        tensors, examples = self.team.broadcast(own)
        inputs, num_items = send_to_device(tensors, self._trainer.args.device)
        return Batch(inputs, batch.encoder_decoder, source and source._replace(examples=examples)), num_items

    def agree(self, finder: MicroBatchSizeFinder) -> None:
        """Gives every rank the most informative verdict, and refuses a loss that cannot be shared."""
        verdict = finder.exactness = most_informative(
            self.team.exchange("the exactness check", finder.exactness)
        )
        if verdict.status == "unsplittable" and finder.splitting != "always":
            raise cannot_share(verdict.evidence)

    def all_reduce(self, loss: torch.Tensor, gradients: Gradients, buffers_change: bool) -> torch.Tensor:
        """Returns the whole batch's loss. After a step's last batch, it also sums the ranks' gradients."""
        parameters = gradients.parameters() if self._trainer.accelerator.sync_gradients else []
        unused = {at for at, parameter in enumerate(parameters) if parameter.grad is None}
        note = (
            float(loss),
            unused,
            buffers_change,
            self._local_stats(),
            to_host(gradients.own_metrics.changes),
        )
        notes = self.team.add_up("a training step", [_dense_gradient(each) for each in parameters], note)
        losses, unused_by_rank, changes, stats, own_metrics = zip(*notes, strict=True)
        gradients.own_metrics.merge([change for each in own_metrics for change in each])
        for at in set.intersection(*unused_by_rank):
            parameters[at].grad = None  # A zero would still decay the weight and update its momentum.
        self.stats = of_team(stats)
        if any(changes):
            self.team.copy_from_first("the buffers", list(gradients.model.buffers()))
        return torch.full((), sum(losses), device=self._trainer.args.device)

    def _exchange_stats(self) -> None:
        self.stats = of_team(self.team.exchange("the sizes", self._local_stats()))


def _dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
    return parameter.grad


def _fingerprint(inputs: Any) -> int:
    checksum = 0
    for tensor in tensors_in(inputs):
        checksum = zlib.crc32(str(tensor.shape).encode(), checksum)
        flat = host_copy(tensor).detach().to_dense().cpu().contiguous().view(-1)
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum

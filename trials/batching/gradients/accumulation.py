"""Adds a batch's gradient to the model's, whole or in micro-batches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from trials.batching.gradients.cached_losses import mini_batches_of
from trials.batching.gradients.gradient_cache import GradientCache
from trials.batching.gradients.loss_items import SUM, Loss
from trials.batching.gradients.own_metrics import OwnMetrics
from trials.batching.gradients.sparse_embeddings import added_by_row, large_embeddings
from trials.batching.microbatch.batch import MicroBatches
from trials.batching.patching import replaced

StockStep = Callable[[Any, Any, Any], torch.Tensor]


class Gradients:
    def __init__(self, loss: Loss, model: Any, stock_step: StockStep) -> None:
        self.loss = loss
        self.model = model
        self._trainer = loss.trainer
        self._stock_step = stock_step
        self.own_metrics = OwnMetrics(self._trainer)
        self._embeddings = [] if self._trainer.args.torch_compile else large_embeddings(model)

    def drop(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def parameters(self) -> list[torch.Tensor]:
        """Returns the trained tensors, including any that only the optimizer holds, such as a temperature."""
        optimized = [each for group in self._trainer.optimizer.param_groups for each in group["params"]]
        return [each for each in dict.fromkeys([*self.model.parameters(), *optimized]) if each.requires_grad]

    def add_whole(self, inputs: Any, num_items: Any, weight: float = 1) -> torch.Tensor:
        """Runs the inputs through `training_step`, which may be a custom one that skips `compute_loss`."""
        accelerator = self._trainer.accelerator
        backward = accelerator.backward

        def weighted_backward(loss: torch.Tensor, **kwargs: Any) -> None:
            if weight:
                backward(loss * weight, **kwargs)

        with nullcontext() if weight == 1 else replaced(accelerator, "backward", weighted_backward):
            return self._stock_step(self.model, inputs, num_items)

    def add_split(self, split: MicroBatches, rule: str, num_items: Any, weight: float = 1) -> torch.Tensor:
        """Adds the micro-batches' share of their batch's gradient, and returns their share of its loss."""
        self.own_metrics.begin()
        if self.loss.self_splitting:
            with mini_batches_of(self.loss.self_splitting, min(map(len, split.groups))):
                loss = self.add_whole(split.batch.whole(), num_items, weight)
            self.own_metrics.add(1)
            return loss
        with self.accumulating():
            if self.loss.is_cached and len(split.groups) > 1:
                cache = GradientCache(self._trainer, self.model, split)
                return cache.backward(cache.encode(), weight * self.cached_weight(num_items)) / weight
            share_of = self.loss.shares(rule, split.batch)
            losses = []
            for rows in split.groups:
                inputs = split.take(rows)
                share = share_of(inputs, len(rows))
                # Without items its mean is 0 / 0, so it runs only for the sake of the Trainer's counters.
                if share or self.own_metrics.names:
                    # A model may divide by the count or ignore it. Scaling both makes either way exact.
                    count = None if num_items is None else num_items * (share or 1)
                    loss = self.add_whole(inputs, count, weight * share)
                    self.own_metrics.add(len(rows) / split.batch.rows if rule == SUM else share)
                    losses += [loss.float() * share] if share else []
            return torch.stack(losses).sum(dim=0) if losses else torch.zeros(())

    def accumulating(self) -> AbstractContextManager[None]:
        """Returns the context in which to run micro-batches whose gradients add up."""
        return added_by_row(self._embeddings)

    def cached_weight(self, num_items: Any) -> float:
        """Returns Trainer's loss factor: it divides by the accumulation steps unless it passes a count."""
        return 1 / self._trainer.current_gradient_accumulation_steps if num_items is None else 1

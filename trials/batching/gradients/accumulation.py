"""Adds a batch's gradient to the model's, in one pass or in several."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from trials.batching.gradients.gradient_cache import CachedPasses
from trials.batching.gradients.loss_items import count_labels, is_encoder_decoder, predicts_next_token
from trials.batching.gradients.sparse_embeddings import added_by_row, large_embeddings
from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.patching import replaced
from trials.batching.private_transformers import on_device

StockStep = Callable[[Any, Any, Any], torch.Tensor]


class Loss:
    """What is known of a Trainer's loss: what it is the mean of, and the hooks that describe it."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._encoder_decoder = is_encoder_decoder(trainer.model)
        self._shifted = predicts_next_token(trainer.model)
        self.has_own_count = hasattr(trainer, "count_loss_items")
        self.is_cached = hasattr(trainer, "encode_rows")
        if self.is_cached != hasattr(trainer, "loss_from_encodings"):
            raise TypeError("Gradient caching needs both methods: encode_rows and loss_from_encodings.")

    def batch(self, inputs: Any) -> Batch:
        return Batch(inputs, self._encoder_decoder)

    def count_items(self, inputs: Any) -> float:
        if self.has_own_count:
            return float(self.trainer.count_loss_items(on_device(self.trainer, inputs)))
        return count_labels(inputs, self._shifted)


class Gradients:
    def __init__(self, loss: Loss, model: Any, stock_step: StockStep) -> None:
        self.loss = loss
        self.model = model
        self._trainer = loss.trainer
        self._stock_step = stock_step
        self._embeddings = [] if self._trainer.args.torch_compile else large_embeddings(model)

    def drop(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def parameters(self) -> list[torch.Tensor]:
        """What is trained. The optimizer may hold more than the model does, such as a temperature."""
        optimized = [each for group in self._trainer.optimizer.param_groups for each in group["params"]]
        return [each for each in dict.fromkeys([*self.model.parameters(), *optimized]) if each.requires_grad]

    def add_whole(self, inputs: Any, num_items: Any, weight: float = 1) -> torch.Tensor:
        """One pass through the Trainer's own step, which may be the user's and skip `compute_loss`."""
        accelerator = self._trainer.accelerator
        backward = accelerator.backward

        def weighted_backward(loss: torch.Tensor, **kwargs: Any) -> None:
            backward(loss * weight, **kwargs)

        with nullcontext() if weight == 1 else replaced(accelerator, "backward", weighted_backward):
            return self._stock_step(self.model, inputs, num_items)

    def add_split(self, parts: MicroBatches, num_items: Any, weight: float = 1) -> torch.Tensor:
        """The passes' share of the gradient and loss that `add_whole` gives for their batch."""
        with self.in_passes():
            return self._add_passes(parts, num_items, weight)

    def in_passes(self) -> AbstractContextManager[None]:
        """Surrounds passes, forward and backward, whose gradients add up."""
        return added_by_row(self._embeddings)

    def _add_passes(self, parts: MicroBatches, num_items: Any, weight: float) -> torch.Tensor:
        if self.loss.is_cached and len(parts.passes) > 1:
            cached = CachedPasses(self._trainer, self.model, parts)
            return cached.backward(cached.encode(), weight * self.cached_weight(num_items)) / weight
        all_items = self.loss.count_items(parts.batch.whole())
        losses = []
        for rows in parts.passes:
            inputs = parts.take(rows)
            share = self.loss.count_items(inputs) / all_items if all_items else len(rows) / parts.batch.rows
            if share == 0:
                continue  # its mean would be 0 / 0
            # A model may divide by the count or ignore it. With both scaled, either way is exact.
            count = None if num_items is None else num_items * share
            losses.append(self.add_whole(inputs, count, weight * share).float() * share)
        return torch.stack(losses).sum(dim=0) if losses else torch.zeros(())

    def cached_weight(self, num_items: Any) -> float:
        """Trainer divides by the accumulation steps unless it has handed the loss a count."""
        return 1 / self._trainer.current_gradient_accumulation_steps if num_items is None else 1

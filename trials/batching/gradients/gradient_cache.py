"""Computes the exact gradient of a loss that couples the rows of a batch, such as in-batch negatives.

Micro-batches are encoded without a graph, and the loss is taken over all encodings at once. Each micro-batch
is then encoded again, with the same dropout masks, and its share of the cached gradient is backpropagated.
"""

from collections.abc import Sequence
from typing import Any

import torch

from trials.batching.microbatch.batch import MicroBatches
from trials.batching.private_transformers import on_device
from trials.batching.state_snapshot import Snapshot
from trials.batching.transfers import take_rows

Encodings = tuple[torch.Tensor, ...]
EncodedChunk = tuple[Sequence[int], Encodings]  # It holds a micro-batch's rows and their encodings.


class GradientCache:
    """Runs this process's micro-batches. In a team, the other ranks supply the remaining chunks."""

    def __init__(self, trainer: Any, model: Any, split: MicroBatches) -> None:
        self._trainer = trainer
        self._model = model
        self._split = split
        self._random_states: list[Snapshot] = []

    @torch.no_grad()
    def encode(self) -> list[EncodedChunk]:
        enter_training_mode(self._trainer, self._model)
        chunks: list[EncodedChunk] = []
        for rows in self._split.groups:
            self._random_states.append(Snapshot(self._trainer.args.device))
            encodings = encode(self._trainer, self._model, self._split.take(rows))
            chunks.append((self._split.batch.positions(rows), encodings))
        return chunks

    def backward(self, chunks: list[EncodedChunk], weight: float, owns_loss: bool = True) -> torch.Tensor:
        """Adds the gradient of `weight` times the loss, and returns that product.

        Without `owns_loss`, parameters that the loss uses directly, such as a temperature, get no gradient.
        """
        trainer, split = self._trainer, self._split
        cache = tuple(each.requires_grad_(each.is_floating_point()) for each in join_chunks(trainer, chunks))
        del chunks
        loss = loss_of(trainer, self._model, cache, split.batch.whole()) * weight
        only = {} if owns_loss else {"inputs": [each for each in cache if each.requires_grad]}
        trainer.accelerator.backward(loss, **only)  # In fp16 this scales the cached gradient, and so all.
        afterwards = Snapshot(trainer.args.device)
        for rows, random_state in zip(split.groups, self._random_states, strict=True):
            random_state.restore()
            _backpropagate(encode(trainer, self._model, split.take(rows)), cache, split.batch.positions(rows))
        afterwards.restore()
        return loss.detach()


def enter_training_mode(trainer: Any, model: Any) -> None:
    """Does what `Trainer.training_step` does first, for the steps that bypass it."""
    model.train()
    if callable(getattr(trainer.optimizer, "train", None)):
        trainer.optimizer.train()


def encode(trainer: Any, model: Any, inputs: Any) -> Encodings:
    with trainer.accelerator.autocast():
        encodings = trainer.encode_rows(model, on_device(trainer, inputs))
    # A view such as hidden[:, 0] would keep all of the micro-batch's hidden states alive, so copy it.
    return tuple(each.clone() for each in ((encodings,) if torch.is_tensor(encodings) else encodings))


def join_chunks(trainer: Any, chunks: list[EncodedChunk]) -> Encodings:
    """Returns the encodings of the whole batch, in the order of its rows."""
    positions = torch.tensor([row for rows, _ in chunks for row in rows]).argsort().tolist()
    by_output = zip(*(encodings for _, encodings in chunks), strict=True)
    return tuple(take_rows(torch.cat(each), positions).to(trainer.args.device) for each in by_output)


def loss_of(trainer: Any, model: Any, encodings: Encodings, inputs: Any) -> torch.Tensor:
    inputs = on_device(trainer, inputs)
    with trainer.accelerator.autocast():
        return trainer.loss_from_encodings(model, encodings[0] if len(encodings) == 1 else encodings, inputs)


def _backpropagate(encodings: Encodings, cache: Encodings, rows: list[int]) -> None:
    pairs = [
        (encoding, take_rows(cached.grad, rows))
        for encoding, cached in zip(encodings, cache, strict=True)
        if encoding.requires_grad and cached.grad is not None  # One tower may be frozen.
    ]
    if pairs:
        outputs, gradients = zip(*pairs, strict=True)
        torch.autograd.backward(outputs, gradients)

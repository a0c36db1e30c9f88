"""The exact gradient of a loss that couples a batch's rows, such as in-batch negatives.

Rows are encoded in passes without a graph, and the loss is taken over all encodings at once. Each pass is
then encoded again, with the same dropout, and its share of the encodings' gradient is pushed back.
"""

from collections.abc import Sequence
from typing import Any

import torch

from trials.batching.microbatch.batch import Batch, MicroBatches
from trials.batching.private_transformers import on_device
from trials.batching.state_snapshot import Snapshot

Encodings = tuple[torch.Tensor, ...]
EncodedChunk = tuple[Sequence[int], Encodings]  # one pass's rows, and their encodings


class CachedPasses:
    """The passes that this process runs. Under a team, the other ranks supply the rest of the pieces."""

    def __init__(self, trainer: Any, model: Any, parts: MicroBatches) -> None:
        self._trainer = trainer
        self._model = model
        self._parts = parts
        self._random_states: list[Snapshot] = []

    @torch.no_grad()
    def encode(self) -> list[EncodedChunk]:
        enter_training_mode(self._trainer, self._model)
        pieces = []
        for rows in self._parts.passes:
            self._random_states.append(Snapshot(self._trainer.args.device))
            pieces.append((rows, _encode(self._trainer, self._model, self._parts.take(rows))))
        return pieces

    def backward(self, pieces: list[EncodedChunk], weight: float, owns_loss: bool = True) -> torch.Tensor:
        """Adds the gradient of `weight` times the loss, and returns that product.

        Without `owns_loss`, parameters that the loss uses directly, such as a temperature, get nothing.
        """
        trainer, parts = self._trainer, self._parts
        cache = tuple(
            each.requires_grad_(each.is_floating_point()) for each in _in_row_order(trainer, pieces)
        )
        del pieces
        loss = _loss(trainer, self._model, cache, parts.batch) * weight
        only = {} if owns_loss else {"inputs": [each for each in cache if each.requires_grad]}
        trainer.accelerator.backward(
            loss, **only
        )  # under fp16 this scales the cached gradient, and so the rest
        afterwards = Snapshot(trainer.args.device)
        for rows, random_state in zip(parts.passes, self._random_states, strict=True):
            random_state.restore()
            _push_back(_encode(trainer, self._model, parts.take(rows)), cache, list(rows))
        afterwards.restore()
        return loss.detach()


def enter_training_mode(trainer: Any, model: Any) -> None:
    """What Trainer's own step does first, for the steps that go around it."""
    model.train()
    if callable(getattr(trainer.optimizer, "train", None)):
        trainer.optimizer.train()


@torch.no_grad()
def evaluation_pieces(trainer: Any, model: Any, parts: MicroBatches) -> list[EncodedChunk]:
    return [(rows, _encode(trainer, model, parts.take(rows))) for rows in parts.passes]


@torch.no_grad()
def evaluation_loss(trainer: Any, model: Any, pieces: list[EncodedChunk], batch: Batch) -> torch.Tensor:
    return _loss(trainer, model, _in_row_order(trainer, pieces), batch)


def _encode(trainer: Any, model: Any, inputs: Any) -> Encodings:
    with trainer.accelerator.autocast():
        encodings = trainer.encode_rows(model, on_device(trainer, inputs))
    # A copy, because a view such as hidden[:, 0] would keep the whole pass's hidden states alive.
    return tuple(each.clone() for each in ((encodings,) if torch.is_tensor(encodings) else encodings))


def _in_row_order(trainer: Any, pieces: list[EncodedChunk]) -> Encodings:
    positions = torch.tensor([row for rows, _ in pieces for row in rows]).argsort()
    by_output = zip(*(encodings for _, encodings in pieces), strict=True)
    return tuple(torch.cat(each)[positions].to(trainer.args.device) for each in by_output)


def _loss(trainer: Any, model: Any, encodings: Encodings, batch: Batch) -> torch.Tensor:
    inputs = on_device(trainer, batch.whole())
    with trainer.accelerator.autocast():
        return trainer.loss_from_encodings(model, encodings[0] if len(encodings) == 1 else encodings, inputs)


def _push_back(encodings: Encodings, cache: Encodings, rows: list[int]) -> None:
    pairs = [
        (encoding, cached.grad[rows])
        for encoding, cached in zip(encodings, cache, strict=True)
        if encoding.requires_grad and cached.grad is not None  # a tower may be frozen
    ]
    if pairs:
        outputs, gradients = zip(*pairs, strict=True)
        torch.autograd.backward(outputs, gradients)

"""The exact gradient of a loss that couples a batch's rows, such as in-batch negatives.

Rows are encoded in passes without a graph, and the loss is taken over all encodings at once. Each pass is
then encoded again, with the same dropout, and its share of the encodings' gradient is pushed back.
"""

from typing import TYPE_CHECKING, Any

import torch

from trials.batching.private_transformers import on_device
from trials.batching.untouched import Snapshot

if TYPE_CHECKING:
    from trials.batching.gradients import Parts

Encodings = tuple[torch.Tensor, ...]


def backward(trainer: Any, model: Any, parts: "Parts", weight: float) -> torch.Tensor:
    """Adds the gradient of `weight` times the loss, and returns that product."""
    model.train()
    if callable(getattr(trainer.optimizer, "train", None)):
        trainer.optimizer.train()
    random_states, encoded = [], []
    with torch.no_grad():
        for rows in parts.passes:
            random_states.append(Snapshot(trainer.args.device))
            encoded.append(encode(trainer, model, parts.take(rows)))
    cache = tuple(each.requires_grad_(each.is_floating_point()) for each in _in_row_order(encoded, parts))
    del encoded
    loss = _loss(trainer, model, cache, parts) * weight
    trainer.accelerator.backward(loss)  # under fp16 this scales the cached gradient, and so the rest
    afterwards = Snapshot(trainer.args.device)
    for rows, random_state in zip(parts.passes, random_states, strict=True):
        random_state.restore()
        _push_back(encode(trainer, model, parts.take(rows)), cache, list(rows))
    afterwards.restore()
    return loss.detach()


@torch.no_grad()
def evaluation_loss(trainer: Any, model: Any, parts: "Parts") -> torch.Tensor:
    encoded = [encode(trainer, model, parts.take(rows)) for rows in parts.passes]
    return _loss(trainer, model, _in_row_order(encoded, parts), parts)


def encode(trainer: Any, model: Any, inputs: Any) -> Encodings:
    with trainer.accelerator.autocast():
        encodings = trainer.encode_rows(model, on_device(trainer, inputs))
    # A copy, because a view such as hidden[:, 0] would keep the whole pass's hidden states alive.
    return tuple(each.clone() for each in ((encodings,) if torch.is_tensor(encodings) else encodings))


def _in_row_order(encoded: list[Encodings], parts: "Parts") -> Encodings:
    positions = torch.tensor([row for rows in parts.passes for row in rows]).argsort()
    return tuple(torch.cat(pieces)[positions] for pieces in zip(*encoded, strict=True))


def _loss(trainer: Any, model: Any, encodings: Encodings, parts: "Parts") -> torch.Tensor:
    inputs = on_device(trainer, parts.batch.whole())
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

"""Trains on pairs of texts, with the hooks that let a batch be split without losing its negatives."""

from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer

from trials.tasks.metrics.retrieval import MarginSoftmax

SIDES = ("text", "text_pair")


class ContrastiveTrainer(Trainer):
    def __init__(self, softmax: MarginSoftmax, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._softmax = softmax

    def encode_rows(self, model: Any, inputs: Any) -> tuple[torch.Tensor, ...]:
        return tuple(
            embed(model, inputs[f"{side}_input_ids"], inputs[f"{side}_attention_mask"]) for side in SIDES
        )

    def loss_from_encodings(self, model: Any, encodings: Any, inputs: Any) -> torch.Tensor:
        return self._softmax(encodings[0], encodings[1], _keys(inputs))

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        encodings = self.encode_rows(model, inputs)
        loss = self.loss_from_encodings(model, encodings, inputs)
        return (loss, encodings) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """Returns no loss: the metrics give that of the whole set, which no batch size bears on."""
        inputs = {name: tensor.to(self.args.device) for name, tensor in inputs.items()}
        return None, self.encode_rows(model, inputs), _keys(inputs)


def embed(model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
    """Returns the mean of the tokens' last hidden states, at unit length."""
    states = model(input_ids=input_ids, attention_mask=attention_mask)[0].float()
    return functional.normalize((states * attention_mask[..., None]).sum(dim=1), dim=-1)


def collate_pairs(pad_token_id: int, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    batch = {}
    for side in SIDES:
        for name, padding in ((f"{side}_input_ids", pad_token_id), (f"{side}_attention_mask", 0)):
            sequences = [torch.tensor(row[name]) for row in rows]
            batch[name] = pad_sequence(sequences, batch_first=True, padding_value=padding)
        batch[f"{side}_key"] = torch.tensor([row[f"{side}_key"] for row in rows])
    return batch


def _keys(inputs: Any) -> torch.Tensor:
    return torch.stack([inputs[f"{side}_key"] for side in SIDES], dim=1)

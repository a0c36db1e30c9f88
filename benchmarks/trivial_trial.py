"""Gives a Trainer the least work that it can do, so that the driver's own costs show."""

from typing import Any

import torch


class Line(torch.nn.Linear):
    def forward(self, input: torch.Tensor, labels: Any = None) -> Any:
        return {"loss": (super().forward(input)[:, 0] - labels).square().mean()}


def build(settings: Any) -> dict[str, Any]:
    rows = [{"input": torch.ones(1), "labels": 1.0}]
    return {"model": Line(1, 1), "train_dataset": rows, "eval_dataset": rows}

"""Wraps the private operator through which torch offers oneDNN's matrix product."""

import torch


def has_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Returns `rows @ weight.T + bias`. It reads the weight in place, transposed or not."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")

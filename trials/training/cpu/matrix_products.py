"""Runs large float32 matrix products in oneDNN. On AMD's processors, torch's MKL leaves AVX-512 unused."""

import os
from typing import Any

import torch

from trials.training.cpu import private_onednn

# oneDNN compiles a kernel for each new shape, which only a large product repays at once. A smaller one must
# recur, so its rows are padded to a round number, and its other sides must be round already.
MIN_MULTIPLICATIONS, MIN_IF_ROUND = 2**27, 2**21
ROUND = 64
# By default oneDNN and torch's wrapper each keep 1,024 kernels, which takes 600 MB on uneven batches.
_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "256"}


def is_faster() -> bool:
    """Returns whether oneDNN beats MKL here, given that the processor is AMD's."""
    has_libraries = torch.backends.mkl.is_available() and private_onednn.has_linear()
    return has_libraries and torch.backends.cpu.get_cpu_capability() == "AVX512"


def limit_caches() -> None:
    for name, size in _CACHE_SIZES.items():
        os.environ.setdefault(name, size)


def mm(stock: Any, keys: Any, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if not _suits_onednn(left, right):
        return stock.call_boxed(keys, left, right)
    # A weight's gradient has a transposed left side, which oneDNN copies. The other side may be smaller.
    if not left.is_contiguous() and right.numel() + left.shape[0] * right.shape[1] < left.numel():
        return private_onednn.linear(right.T, left, None).T.contiguous()
    return _linear(left, right.T, None)


def addmm(
    stock: Any, keys: Any, bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **scales: Any
) -> torch.Tensor:
    is_bias = bias.dtype == torch.float32 and bias.shape == right.shape[1:] and bias.is_contiguous()
    if scales or not (is_bias and _suits_onednn(left, right)):
        return stock.call_boxed(keys, bias, left, right, **scales)
    return _linear(left, right.T, bias)


def _linear(left: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rows, inner = left.shape
    if rows % ROUND:
        left = torch.cat([left, left.new_zeros(-rows % ROUND, inner)])
    return private_onednn.linear(left, weight, bias).resize_(rows, weight.shape[0])


def _suits_onednn(left: torch.Tensor, right: torch.Tensor) -> bool:
    if left.ndim != 2 or right.ndim != 2:
        return False
    (rows, inner), (depth, columns) = left.shape, right.shape
    least = MIN_MULTIPLICATIONS if inner % ROUND or columns % ROUND else MIN_IF_ROUND
    if rows * inner * columns < least or min(rows, inner, columns) < ROUND or inner != depth:
        return False
    # With any other strides oneDNN falls back on a reference kernel, which is very slow.
    is_dense = all(each.is_contiguous() or each.T.is_contiguous() for each in (left, right))
    return is_dense and left.dtype == right.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)

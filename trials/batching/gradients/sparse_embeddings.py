"""Uses sparse embedding gradients, so that micro-batches do not each allocate a table of mostly zeros."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from trials.batching.patching import replaced
from trials.batching.private_torch import has_gradient_hooks

# A smaller table is filled and added faster than a sparse gradient is built.
MIN_WEIGHTS = 2**18


def large_embeddings(model: nn.Module) -> list[nn.Embedding]:
    """Returns large CPU tables only. A GPU fills a table quickly, and adds sparse rows in no fixed order."""
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Embedding)
        and isinstance(module.weight, nn.Parameter)
        and module.weight.is_cpu
        and module.weight.numel() >= MIN_WEIGHTS
        and not (module.sparse or module.scale_grad_by_freq)
    ]


@contextmanager
def added_by_row(embeddings: list[nn.Embedding]) -> Iterator[None]:
    """Makes backward passes add only the table rows that they used. The accumulated gradient stays dense."""
    with ExitStack() as stack:
        for module in embeddings:
            if module.weight.requires_grad and not has_gradient_hooks(module.weight):
                stack.enter_context(replaced(module, "sparse", True))
                stack.callback(module.weight.register_post_accumulate_grad_hook(_make_dense).remove)
        yield


def _make_dense(weight: torch.Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()

"""Sizes the passes of a loss that caches its own gradient, as sentence-transformers' cached losses do."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from trials.batching.patching import replaced


def cached_losses(trainer: Any) -> list[Any]:
    """Returns the modules that cut a batch into mini-batches, or none unless every loss has one."""
    loss = getattr(trainer, "loss", None)
    found = [_with_mini_batches(each) for each in (loss.values() if isinstance(loss, Mapping) else [loss])]
    return [module for each in found for module in each] if all(found) else []


def _with_mini_batches(loss: Any) -> list[Any]:
    if not (isinstance(loss, nn.Module) and getattr(loss, "uses_gradient_cache", False)):
        return []
    # The size may belong to an inner loss, as under MatryoshkaLoss.
    return [each for each in loss.modules() if isinstance(vars(each).get("mini_batch_size"), int)]


@contextmanager
def mini_batches_of(losses: list[Any], rows: int) -> Iterator[None]:
    """Lowers the losses' mini-batches to at most `rows` inside the block."""
    with ExitStack() as stack:
        for loss in losses:
            stack.enter_context(replaced(loss, "mini_batch_size", min(rows, loss.mini_batch_size)))
            if getattr(loss, "mini_batch_num_tokens", None) is not None:  # It would overrule the rows.
                stack.enter_context(replaced(loss, "mini_batch_num_tokens", None))
        yield

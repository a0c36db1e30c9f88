"""Turns activation checkpointing on and off, for every transformers model inside a module."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from trials.batching.patching import replaced
from trials.batching.private_transformers import CHECKPOINT_FUNCTION
from trials.batching.state_snapshot import Attribute, Snapshot


class ActivationCheckpointing:
    """Sets the layers' own switches.

    The method of transformers gives all layers one function, which knows none of their buffers. It also makes
    frozen embeddings require a gradient, which only reentrant checkpointing needs.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device

    @property
    def is_supported(self) -> bool:
        return bool(self._layers())

    @property
    def is_on(self) -> bool:
        return any(getattr(module, "gradient_checkpointing", False) for module in self._model.modules())

    @contextmanager
    def turned_on(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers():
                stack.enter_context(replaced(layer, "gradient_checkpointing", True))
                run = partial(_checkpointed, self._device, _running_statistics(layer))
                setattr(layer, CHECKPOINT_FUNCTION, run)
                stack.callback(vars(layer).pop, CHECKPOINT_FUNCTION, None)
            yield

    def _layers(self) -> list[nn.Module]:
        models = (each for each in self._model.modules() if isinstance(each, PreTrainedModel))
        inside = (
            each for model in models if model.supports_gradient_checkpointing for each in model.modules()
        )
        return [each for each in dict.fromkeys(inside) if hasattr(each, "gradient_checkpointing")]


def _running_statistics(layer: nn.Module) -> list[Attribute]:
    """Returns the buffers that a pass may update. A matrix of integers is a quantized weight or an index."""
    return [
        (module, name)
        for module in layer.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point() or buffer.ndim < 2
    ]


def _checkpointed(
    device: torch.device, buffers: list[Attribute], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Recomputes from the buffers and random state of the first run, and leaves both as they are."""
    if torch.compiler.is_compiling():  # A compiled graph sees to both, and could not hold a snapshot.
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    random_state, values = Snapshot(device), [getattr(*each).clone() for each in buffers]
    has_run = False

    def run(*args: Any) -> Any:
        nonlocal has_run
        with ExitStack() as stack:
            if has_run:
                stack.callback(Snapshot(device).restore)
                random_state.restore()
                for (module, name), value in zip(buffers, values, strict=True):
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, value.clone())
            has_run = True
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

"""Allocates the memory that the optimizer will need, without changing the optimizer or the weights.

Adam allocates its state at the first step, and a step that fails halfway cannot be redone. So a temporary
clone of the optimizer takes one step first, and its state stays allocated during the probes.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from trials.batching.memory import oom
from trials.batching.private_torch import is_hook_registry

# These leave the weights as they are at a learning rate of 0. For any other, the weights are backed up.
_NO_OP_AT_ZERO_RATE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
# These update the weights during the backward pass, which can then be neither probed nor redone.
_FUSED_WITH_BACKWARD = ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer")


def unwrap(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def refuse_if_fused_with_backward(optimizer: Any) -> None:
    name = type(unwrap(optimizer)).__name__
    if name in _FUSED_WITH_BACKWARD:
        raise ValueError(
            f"{name} updates the weights during the backward pass, so a step that runs out of memory "
            "could not be redone. Choose an optimizer that is not layer-wise."
        )


@contextmanager
def weights_kept(optimizer: Any) -> Iterator[None]:
    optimizer = unwrap(optimizer)
    is_safe = optimizer.state or type(optimizer) in _NO_OP_AT_ZERO_RATE
    backup = [] if is_safe else [(each, each.detach().to("cpu", copy=True)) for each in _trained(optimizer)]
    try:
        yield
    finally:
        for parameter, saved in backup:
            parameter.detach().copy_(saved)


def allocate_optimizer_state(optimizer: Any) -> object:
    """Returns an object as large as the optimizer's state will be. The gradients must be allocated."""
    optimizer = unwrap(optimizer)
    if optimizer.state:
        return None
    wraps_another = any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values())
    if not wraps_another:
        clone = _clone(optimizer)
        try:
            clone.step()
            return clone
        except Exception as error:
            if oom.classify(error) is not None:
                raise
    # The optimizer cannot be cloned, so assume Adam's two moments.
    return [torch.empty_like(parameter) for parameter in _trained(optimizer) for _ in range(2)]


def _clone(optimizer: Any) -> Any:
    clone = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name == "step":  # This is a schedule's wrapper, which is bound to the original.
            continue
        if is_hook_registry(name):
            value = type(value)()
        vars(clone)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    clone.state = defaultdict(dict)
    clone.param_groups = [dict(group) for group in optimizer.param_groups]
    if type(optimizer) in _NO_OP_AT_ZERO_RATE:
        for group in clone.param_groups:
            group["lr"] = group["lr"] * 0
    return clone


def _trained(optimizer: Any) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]

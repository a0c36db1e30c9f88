"""Takes the memory that the optimizer will take, without touching the optimizer or the weights.

Adam allocates its state at the first step, and a step that fails half-way cannot be redone. So a throwaway
twin of the optimizer takes one step first, and its state stays in place during the probes.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from trials.batching.memory import oom

# These leave the weights as they are at a learning rate of 0. For any other, the weights are backed up.
_STILL_AT_RATE_ZERO = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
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
    is_safe = optimizer.state or type(optimizer) in _STILL_AT_RATE_ZERO
    backup = [] if is_safe else [(each, each.detach().to("cpu", copy=True)) for each in _trained(optimizer)]
    try:
        yield
    finally:
        for parameter, saved in backup:
            parameter.detach().copy_(saved)


def allocate_optimizer_state(optimizer: Any) -> object:
    """Something that holds as much memory as the optimizer's state will. The gradients must be in place."""
    optimizer = unwrap(optimizer)
    if optimizer.state:
        return None
    wraps_another = any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values())
    if not wraps_another:
        twin = _twin(optimizer)
        try:
            twin.step()
            return twin
        except Exception as error:
            if oom.classify(error) is not None:
                raise
    # It cannot be rehearsed, so assume Adam's two moments.
    return [torch.empty_like(parameter) for parameter in _trained(optimizer) for _ in range(2)]


def _twin(optimizer: Any) -> Any:
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name == "step":  # a schedule's wrapper, bound to the original
            continue
        if name.endswith("_hooks"):
            value = type(value)()
        vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    twin.state = defaultdict(dict)
    twin.param_groups = [dict(group) for group in optimizer.param_groups]
    if type(optimizer) in _STILL_AT_RATE_ZERO:
        for group in twin.param_groups:
            group["lr"] = group["lr"] * 0
    return twin


def _trained(optimizer: Any) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]

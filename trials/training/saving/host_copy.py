"""Copies a model's weights to the host, so that a thread can write them while the model trains on."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import nn

from trials.batching.memory import oom
from trials.batching.memory.host_ram import free_ram, has_process_limit
from trials.batching.private_torch import BUFFERS, PARAMETERS, SUBMODULES

# Writing may copy the weights once more, and the node's other trials may be saving too.
SHARE_OF_FREE_RAM = 0.2


def has_room_for(model: Any) -> bool:
    size = sum(each.nbytes for each in chain(model.parameters(), model.buffers()))
    is_quantized = getattr(model, "is_quantized", False)
    return not (is_quantized or has_process_limit()) and size < free_ram() * SHARE_OF_FREE_RAM


def host_copy_of(model: Any) -> Any:
    """Returns a model that is fit only for saving, or None if it could still change with the original.

    `copy.deepcopy` would also follow hooks and attributes, which may hold the Trainer or a device's tensors.
    """
    tensors = [*model.parameters(), *model.buffers()]
    is_plain = all(type(each) in (nn.Parameter, torch.Tensor) and not each.is_meta for each in tensors)
    if not is_plain or not all(map(_saves_as_usual, model.modules())):
        return None
    try:
        copies: dict[int, Any] = {id(each): _on_host(each) for each in tensors}
    except Exception as error:
        if oom.classify(error) not in oom.RETRYABLE:
            raise
        return None
    made = _with_tensors(model, copies)
    for name in vars(made).keys() & {"config", "generation_config"}:  # Saving writes to them.
        vars(made)[name] = copy.deepcopy(vars(made)[name])
    own = {id(each) for each in copies.values()}
    return made if all(id(each) in own for each in made.state_dict(keep_vars=True).values()) else None


def _saves_as_usual(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return not is_scripted and type(module).state_dict is nn.Module.state_dict


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().to("cpu", copy=True)
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _with_tensors(module: Any, copies: dict[int, Any]) -> Any:
    """Copies the tree of modules. What is tied stays tied, as `copies` holds each object's one copy."""
    if module is not None and id(module) not in copies:
        made = copies[id(module)] = object.__new__(type(module))
        vars(made).update(vars(module))
        for table in (PARAMETERS, BUFFERS, SUBMODULES):
            vars(made)[table] = {
                name: _with_tensors(each, copies) for name, each in vars(module)[table].items()
            }
    return None if module is None else copies[id(module)]

"""Wraps every private name of torch that the project uses."""

from functools import cache
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

# These name the attributes in which a module keeps its parameters, its buffers and its submodules.
PARAMETERS, BUFFERS, SUBMODULES = "_parameters", "_buffers", "_modules"

without_dispatch_modes = _disable_current_modes


@cache
def may_allocate(operator: Any) -> bool:
    """Returns False for views and in-place operators, whose results live in their inputs' storage."""
    return any(result.alias_info is None for result in operator._schema.returns)


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {each.name: value for each, value in zip(operator._schema.arguments, args, strict=False)} | kwargs


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if not operator._schema.is_mutable:
        return []
    given, declared = named_arguments(operator, args, kwargs), operator._schema.arguments
    return [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]


def has_gradient_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def write_count(tensor: Any) -> int:
    """Returns a number that each in-place change of the tensor raises."""
    return tensor._version


def is_hook_registry(optimizer_attribute: str) -> bool:
    return optimizer_attribute.endswith("_hooks")


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def forget_workers(loader: Any) -> None:
    """Makes a copy of a data loader start workers of its own."""
    loader._iterator = None


def stop_workers(loader: Any) -> None:
    """Stops a data loader's persistent workers. It starts new ones if it is used again."""
    loader = getattr(loader, "base_dataloader", loader)
    iterator = getattr(loader, "_iterator", None)
    if iterator is not None:
        iterator._shutdown_workers()
        loader._iterator = None

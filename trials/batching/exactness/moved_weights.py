"""Finds and restores the untrained weights that a training pass writes, such as a mean teacher's."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from trials.batching.gradients.accumulation import Gradients
from trials.batching.microbatch.batch import tensors_in
from trials.batching.private_torch import TorchDispatchMode, written_arguments
from trials.batching.state_snapshot import is_users_class, modules_of


class MovedWeights(TorchDispatchMode):
    """Watches the writes, not the values, since an average of equal weights leaves them as they are."""

    def __init__(self, gradients: Gradients) -> None:
        super().__init__()
        self._weights = [(each, each.data) for each in _possible_averages(gradients)]
        self._by_storage = {_address(data): data for _, data in self._weights}
        self._copies: dict[int, torch.Tensor] = {}

    @property
    def exist(self) -> bool:
        return bool(self._copies) or bool(self._assigned())

    @contextmanager
    def watched(self) -> Iterator[None]:
        with self if self._weights else nullcontext():  # Watching slows every operator.
            yield

    def restore(self) -> None:
        for address, copy in self._copies.items():
            self._by_storage[address].copy_(copy)
        for weight, data in self._assigned():
            weight.data = data

    def _assigned(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Leaves out a teacher that the loss has only converted, or sent to the device."""
        return [
            (now, data)
            for now, data in self._weights
            if _address(now) != _address(data) and (now.device, now.dtype) == (data.device, data.dtype)
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for address in map(_address, tensors_in(written_arguments(func, args, kwargs))):
            if address in self._by_storage and address not in self._copies:
                self._copies[address] = self._by_storage[address].to("cpu", copy=True)
        return func(*args, **kwargs)


def _possible_averages(gradients: Gradients) -> list[torch.Tensor]:
    """Returns the untrained weights that have a trained one's shape, if a script's code runs in a pass."""
    trainer = gradients.loss.trainer
    modules = modules_of(trainer)
    if trainer.args.torch_compile or not any(
        map(is_users_class, {*type(trainer).__mro__, *map(type, modules)})
    ):
        return []
    trained = {
        each for group in trainer.optimizer.param_groups for each in group["params"] if each.requires_grad
    }
    shapes = {each.shape for each in trained}
    untrained = {each for module in modules for each in module.parameters(recurse=False)} - trained
    return [each for each in untrained if each.shape in shapes and _address(each)]


def _address(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0

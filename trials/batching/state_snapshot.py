"""Saves and restores random state and buffers, so that probes and failed steps do not change the run."""

import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy
import torch
from torch import nn
from torch.nn import functional

from trials.batching.patching import replaced

_DROPOUT_WORDS = ("dropout", "layerdrop", "drop_prob", "drop_path", "pdrop", "jitter_noise", "neftune")

# A buffer is found by its module and name, because a forward pass may assign a new tensor.
Buffer = tuple[nn.Module, str]


def buffers_of(model: nn.Module) -> list[Buffer]:
    return [(module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)]


class Snapshot:
    """Saves the random generators and the given buffers, such as BatchNorm's running statistics."""

    def __init__(self, device: torch.device, buffers: Iterable[Buffer] = ()) -> None:
        self._python = random.getstate()
        self._numpy = numpy.random.get_state()
        self._cpu = torch.get_rng_state()
        self._device = device
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)
        if self._accelerator is not None:
            self._on_device = self._accelerator.get_rng_state(device)
        tensors = {buffer: getattr(*buffer) for buffer in buffers}
        self._buffers = [(key, each, each.detach().to("cpu", copy=True)) for key, each in tensors.items()]

    def changed_buffers(self) -> list[Buffer]:
        return [
            buffer for buffer, _, saved in self._buffers if not torch.equal(getattr(*buffer).cpu(), saved)
        ]

    def restore(self) -> None:
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._accelerator is not None:
            self._accelerator.set_rng_state(self._on_device, self._device)
        for (module, name), tensor, saved in self._buffers:
            tensor.detach().copy_(saved)
            # A rotary table must match its cached length, which is no buffer. The module renews both itself.
            if getattr(module, name) is not tensor and not hasattr(module, "max_seq_len_cached"):
                setattr(module, name, tensor)


@contextmanager
def seeded(device: torch.device, name: str) -> Iterator[None]:
    """Seeds the random generators from `name` inside the block, and restores them afterwards."""
    before, seed = Snapshot(device), zlib.crc32(name.encode())
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    try:
        yield
    finally:
        before.restore()


@contextmanager
def dropout_zeroed(model: nn.Module) -> Iterator[None]:
    """Turns dropout off but keeps the model in training mode, where BatchNorm couples the rows."""
    with ExitStack() as stack:
        stack.enter_context(replaced(functional, "dropout", lambda input, *args, **kwargs: input))
        for module in model.modules():
            is_dropout = "dropout" in type(module).__name__.lower()
            for name, value in list(vars(module).items()):
                is_rate = (is_dropout and name == "p") or any(word in name for word in _DROPOUT_WORDS)
                if is_rate and isinstance(value, float):
                    stack.enter_context(replaced(module, name, 0.0))
        yield

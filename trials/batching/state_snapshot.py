"""Keeps probes and failed attempts from leaving a trace in the experiment."""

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


# By owner and name, since a forward pass may assign a new tensor.
Buffer = tuple[nn.Module, str]


def buffers_of(model: nn.Module) -> list[Buffer]:
    return [(module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)]


class Snapshot:
    """The random generators and some buffers, such as BatchNorm's running statistics, as they are now."""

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
            if getattr(module, name) is not tensor and not _is_rotary_table(module):
                setattr(module, name, tensor)


def _is_rotary_table(module: nn.Module) -> bool:
    """It goes with a cached length that is no buffer, and the module renews both by itself."""
    return hasattr(module, "max_seq_len_cached")


@contextmanager
def seeded(device: torch.device, name: str) -> Iterator[None]:
    """Draws from the random streams of this name for a while, then goes on with the earlier ones."""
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
    """Turns dropout off while the model stays in training mode, where BatchNorm shows itself."""
    with ExitStack() as stack:
        stack.enter_context(replaced(functional, "dropout", lambda input, *args, **kwargs: input))
        for module in model.modules():
            is_dropout = "dropout" in type(module).__name__.lower()
            for name, value in list(vars(module).items()):
                is_rate = (is_dropout and name == "p") or any(word in name for word in _DROPOUT_WORDS)
                if is_rate and isinstance(value, float):
                    stack.enter_context(replaced(module, name, 0.0))
        yield

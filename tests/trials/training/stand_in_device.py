"""Makes the CPU act as a device beside the host, and notes each call that would wait for it on CUDA.

The device is `cpu:0`. A tensor is on it if it was sent there, made there, or computed from one that is.
"""

import sys
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trials.batching.microbatch.batch import tensors_in

DEVICE = torch.device("cpu", 0)
_READS = {
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "__format__",
}
_READS |= {"equal", "allclose", "is_nonzero", "__contains__"}
# The host needs the size of their results.
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


class StandInDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = Counter()  # by the package of the calling code, and the cause
        self._on_device = WeakIdKeyDictionary()
        self._in_flight = []  # These copies to the host hold garbage until the next wait.

    def hold(self, tensors):
        for tensor in tensors:
            self._on_device[tensor] = True

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in ("to", "cpu"):
            return self._copy(func, args, kwargs, "cpu" if name == "cpu" else None)
        is_on_device = any(each in self._on_device for each in tensors_in((args, kwargs)))
        if is_on_device and name in ("device", "is_cpu"):
            return DEVICE if name == "device" else False
        if is_on_device and (name in _READS | _SIZED_BY_VALUES or (name == "where" and len(args) == 1)):
            self._wait(name)
        elif name in ("__getitem__", "__setitem__") and args[0] in self._on_device:
            self._index(args[1])
        elif name == "copy_" and (args[0] in self._on_device) != (args[1] in self._on_device):
            self._wait(name)
            return func(*args, **kwargs)
        elif name in ("tensor", "as_tensor") and kwargs.get("device") == DEVICE and not is_on_device:
            self._wait("a copy to the device")
        result = func(*args, **kwargs)
        if kwargs.get("device", DEVICE if is_on_device else None) == DEVICE:
            self.hold(tensors_in(result))
        return result

    def _index(self, key):
        for each in key if isinstance(key, tuple) else (key,):
            if isinstance(each, list) or (
                torch.is_tensor(each) and each.ndim and each not in self._on_device
            ):
                self._wait("an index from the host")
            elif torch.is_tensor(each) and each.dtype == torch.bool:
                self._wait("a mask as an index")

    def _copy(self, func, args, kwargs, target):
        tensor, was_on_device = args[0], args[0] in self._on_device
        for each in (*args[1:], kwargs.get("device")):
            if torch.is_tensor(each):
                target = DEVICE if each in self._on_device else "cpu"
            elif isinstance(each, str | torch.device):
                target = each
        is_on_device = was_on_device if target is None else torch.device(target) == DEVICE
        result = func(
            *(("cpu" if isinstance(each, torch.device) else each) for each in args),
            **kwargs | _on_cpu(kwargs),
        )
        if is_on_device != was_on_device:
            result = result.clone() if result is tensor else result
            if not kwargs.get("non_blocking"):
                self._wait("a copy to the device" if is_on_device else "a copy to the host")
            elif was_on_device:
                self._in_flight.append((result, result.clone()))
                result.fill_(77)
        self.hold([result] if is_on_device else [])
        return result

    def _wait(self, cause):
        frame = sys._getframe()
        while (package := frame.f_globals["__name__"].partition(".")[0]) in ("tests", "torch"):
            frame = frame.f_back
        self.waits[package, cause] += 1
        while self._in_flight:
            result, values = self._in_flight.pop()
            result.copy_(values)


def _on_cpu(kwargs):
    return {"device": "cpu"} if kwargs.get("device") == DEVICE else {}

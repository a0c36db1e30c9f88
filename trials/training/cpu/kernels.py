"""Replaces those of torch's CPU kernels that are slow on AMD's processors.

That happens below autograd and autocast, so the graph, the saved tensors and the precision stay as they were.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from trials.spec import TrialSpec
from trials.training.cpu import dropout_masks, matrix_products

# A kernel takes the stock one, the dispatch keys for calling that, and the operator's arguments.
Kernels = Mapping[str, Callable[..., Any]]
MASKS: Kernels = {"bernoulli_.float": dropout_masks.bernoulli_}
PRODUCTS: Kernels = {"mm": matrix_products.mm, "addmm": matrix_products.addmm}
_UNTIL_EXIT = ExitStack()


def kernels_for(spec: TrialSpec) -> Kernels:
    """Returns the kernels for a built-in task on the CPU. A user's script gets torch as it is."""
    is_on_cpu = not (spec.gpus and torch.accelerator.is_available())
    return faster_kernels() if is_on_cpu and spec.splits is not None else {}


def use_faster_kernels(spec: TrialSpec) -> None:
    """Changes this process for good, so it is only for a job's own."""
    if kernels := kernels_for(spec):
        _UNTIL_EXIT.enter_context(using(kernels))


def faster_kernels() -> Kernels:
    """Decides by the processor and never by a timing, so that a machine always gives the same results."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    if not capabilities.get("cpu_name", "").startswith("AMD"):
        return {}
    return {**MASKS, **PRODUCTS} if matrix_products.is_faster() else MASKS


@contextmanager
def using(kernels: Kernels) -> Iterator[None]:
    """Uses the kernels in all threads of the process."""
    matrix_products.limit_caches()
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns of any kernel that is replaced.
        for name, kernel in kernels.items():
            stock = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(kernel, stock), "CPU", with_keyset=True)
    try:
        yield
    finally:
        del library  # That restores the stock kernels.

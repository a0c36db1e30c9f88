"""Measures what a trial's process holds of a GPU outside torch's allocator."""

import torch

from trials.batching.memory.share import CUDA_CONTEXT_BYTES
from trials.selftest.checks.pruning import train_and_hold
from trials.selftest.child import Child
from trials.selftest.memory import used_bytes
from trials.selftest.results import Machine, Result
from trials.selftest.workloads import classifier, fastest_precision
from trials.units import MB


def measure_context(machine: Machine) -> Result:
    with Child() as trial:
        before = used_bytes(machine.device)
        # Kernels are loaded at their first use, so the context grows during the first steps.
        trial.call(train_and_hold, classifier(machine), machine.device, fastest_precision(machine))
        size = used_bytes(machine.device) - before - trial.call(torch.cuda.memory_reserved)
    figures = {"bytes": size, "assumed_bytes": CUDA_CONTEXT_BYTES}
    detail = f"{size / MB:,.0f} MB; sharing assumes {CUDA_CONTEXT_BYTES / MB:,.0f} MB"
    if size > CUDA_CONTEXT_BYTES:
        advice = "Trials whose shares fill this GPU may run it out of memory. Leave a share free"
        return Result("warning", detail, advice, figures)
    return Result("measured", detail, figures=figures)

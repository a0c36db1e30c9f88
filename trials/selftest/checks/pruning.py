"""Checks that a pruned trial gives its memory back, both within its process and by ending it."""

import time
from contextlib import suppress
from typing import Any

from trials.batching import BatchCollapsed
from trials.selftest.child import Child
from trials.selftest.memory import release, tensor_meter, used_bytes
from trials.selftest.results import Machine, Result
from trials.selftest.training import build_model, make_trainer
from trials.selftest.workloads import Workload, classifier
from trials.units import MB

COLLAPSES = 3
# The weights and their gradients fit under this many times the weights, but a whole batch does not.
LIMIT_IN_WEIGHTS = 4
# Other processes may move the device's total a little.
KEPT_SHARE = 0.05
SECONDS_TO_RETURN = 10
_TRAINERS: list[Any] = []


def check_pruning(machine: Machine) -> Result:
    workload, device = classifier(machine), machine.device
    with Child() as trial:
        before = used_bytes(device) if machine.gpus else 0  # A forked process holds host memory at once.
        leaked = trial.call(_bytes_left_by_collapses, workload, device)
        trial.call(train_and_hold, workload, device)
        held = used_bytes(device) - before
    deadline = time.monotonic() + SECONDS_TO_RETURN
    while (kept := used_bytes(device) - before) > held * KEPT_SHARE and time.monotonic() < deadline:
        time.sleep(0.1)
    figures = {"leaked_bytes": leaked, "held_bytes": held, "kept_bytes": kept}
    if leaked > 0:
        advice = "Run each Trainer in a process of its own, as sweeps do, and report it"
        return Result(
            "failed", f"{COLLAPSES} collapsed runs left {leaked:,} bytes of tensors", advice, figures
        )
    killed = f"a killed trial held {held / MB:,.0f} MB, and left {max(kept, 0) / MB:,.0f} MB"
    if kept > held * KEPT_SHARE:
        advice = "Look in nvidia-smi for other processes on this GPU, and try again when it is idle"
        return Result("failed", killed, advice, figures)
    return Result("passed", f"{COLLAPSES} collapsed runs left no tensor; {killed}", figures=figures)


def train_and_hold(workload: Workload, device: str, precision: str = "fp32") -> None:
    """Leaves this process as a trial is between two steps."""
    _TRAINERS.append(make_trainer(workload, device, precision, ours={}, optim=workload.optimizer))
    _TRAINERS[-1].train()


def _bytes_left_by_collapses(workload: Workload, device: str) -> int:
    limit = build_model(workload, "meta").get_memory_footprint() * LIMIT_IN_WEIGHTS
    with tensor_meter(device) as first:  # cuBLAS keeps a workspace from its first use.
        _collapse(workload, device, limit)
    with tensor_meter(device) as later:
        for _ in range(COLLAPSES):
            _collapse(workload, device, limit)
    return later.live - first.live


def _collapse(workload: Workload, device: str, limit: int) -> None:
    with suppress(BatchCollapsed):
        ours = {"memory_limit": limit, "min_batch_size": workload.batch_size}
        make_trainer(workload, device, ours=ours).train()
        raise RuntimeError(f"a whole batch ran under a limit of {limit / MB:,.1f} MB, which cannot hold it")
    release()

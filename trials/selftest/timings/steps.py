"""Times training steps, stock beside ours."""

import statistics
from typing import Any

from trials.selftest.results import Machine, Result
from trials.selftest.timings.turns import UNTIMED_STEPS, step_seconds
from trials.selftest.training import make_trainer
from trials.selftest.workloads import Workload

STEPS = 20


def time_steps(machine: Machine, workload: Workload, precision: str) -> Result:
    usual: dict[str, Any] = {"optim": workload.optimizer, "learning_rate": 5e-5, "max_grad_norm": 1.0}
    contenders: list[dict[str, Any] | None] = [None, {}]
    trainers = [
        make_trainer(
            workload, machine.device, precision, ours, True, max_steps=UNTIMED_STEPS + STEPS, **usual
        )
        for ours in contenders
    ]
    times = step_seconds(trainers, machine.device)
    stock, ours = (1000 * statistics.mean(each[UNTIMED_STEPS:]) for each in times)
    figures = {
        "stock_ms": stock,
        "ours_ms": ours,
        "speed": stock / ours,
        "stock_first_ms": 1000 * times[0][0],
        "ours_first_ms": 1000 * times[1][0],
        "batch_size": workload.batch_size,
        "settled_batch_size": trainers[1].settled_batch_size,
        "lengths": workload.lengths,
        "optimizer": workload.optimizer,
        "precision": precision,
    }
    detail = f"stock {stock:.1f} ms, ours {ours:.1f} ms: {stock / ours:.2f} times the speed, in {precision}"
    return Result("measured", detail, figures=figures)

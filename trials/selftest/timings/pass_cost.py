"""Measures the fixed cost of one more forward and backward pass, beside what length buckets assume."""

import statistics
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from trials.batching.gradients.loss_items import Loss
from trials.batching.sizing.cost_model import training_cost
from trials.selftest.results import Machine, Result
from trials.selftest.timings.turns import wall_clock
from trials.selftest.training import collate, make_rows, make_trainer
from trials.selftest.workloads import Workload, fastest_precision

REPEATS = 7
SHORTEST = 4
# A pass that takes this many times the fixed cost shows the rate of the arithmetic.
LARGE_PASS = 8


def measure_pass(machine: Machine, workload: Workload) -> Result:
    """Gives both costs as times, at the rate of arithmetic that the device has shown."""
    precision = fastest_precision(machine)
    trainer = make_trainer(workload, machine.device, precision, max_steps=1)
    trainer.train()  # This wraps the model for its precision.
    assumed, length = training_cost(Loss(trainer), is_shared=False), workload.lengths[1]
    assert assumed is not None
    fixed = _seconds_for(trainer, workload, 1, SHORTEST)
    rows, seconds = 1, _seconds_for(trainer, workload, 1, length)
    with suppress(torch.OutOfMemoryError):
        while seconds < LARGE_PASS * fixed:
            rows, seconds = 2 * rows, _seconds_for(trainer, workload, 2 * rows, length)
    # A GPU computes while the host launches, whereas a CPU does one after the other.
    rate = rows * assumed.of_row((length,)) / (seconds if machine.gpus else seconds - fixed)
    figures: dict[str, Any] = {"ms": 1000 * fixed, "assumed_ms": 1000 * assumed.fixed / rate}
    figures |= {"operations": fixed * rate, "assumed_operations": assumed.fixed, "tflops": rate / 1e12}
    figures |= {"precision": precision, "large_pass_tokens": rows * length, "large_pass_ms": 1000 * seconds}
    detail = (
        f"{figures['ms']:.1f} ms; length buckets assume {figures['assumed_ms']:.1f} ms "
        f"at the measured {figures['tflops']:.3g} TFLOPS in {precision}"
    )
    return Result("measured", detail, figures=figures)


def _seconds_for(trainer: Any, workload: Workload, rows: int, length: int) -> float:
    batch, times = collate(make_rows(replace(workload, lengths=(length, length)), rows)), []
    for _ in range(REPEATS):
        began = wall_clock(trainer.args.device.type)
        trainer.training_step(trainer.model, batch)
        times.append(wall_clock(trainer.args.device.type) - began)
    return statistics.median(times)

"""Lists the checks and timings of one machine, and runs them in turn."""

import platform
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trials.selftest import workloads
from trials.selftest.isolation import Isolation
from trials.selftest.results import Machine, Result, Row

DRIVER, SEED, SHORT_STEPS = "driver and torch", "one seed, one result", "steps, short texts"
SECONDS = 120
_CHECK_DRIVER = "trials.selftest.checks.driver:check_driver"
_ADVICE = "Try again while nothing else uses the device. If it recurs, report it with `selftest --json`"
_NCCL_ADVICE = (
    "Run it again with NCCL_DEBUG=INFO, and check that /dev/shm has 1 GB. Keep resources.workers at 1"
)


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # It lies under `trials.selftest`, and takes the machine and then `args`.
    args: tuple[Any, ...] = ()
    why_skipped: str = ""
    advice: str = _ADVICE


def checks_for(machine: Machine) -> Iterator[Check]:
    classifier, language_model = workloads.classifier(machine), workloads.language_model(machine)
    models = {
        "classifier": (classifier, ""),
        "language model": (language_model, "" if language_model else workloads.NO_ROOM),
    }
    for name, (model, no_room) in models.items():
        for precision in ("fp32", "bf16", "fp16"):
            function = "checks.recovery:check_recovery"
            yield Check(f"recovery, {name}, {precision}", function, (model, precision), no_room)
    yield Check("memory after a prune", "checks.pruning:check_pruning")
    yield Check(SEED, "checks.seed:check_seed")
    too_few = "" if len(machine.gpus) > 1 else "it needs two GPUs on one machine"
    yield Check("NCCL", "checks.team:check_team", (), too_few, _NCCL_ADVICE)
    yield Check(
        "CUDA context", "timings.context:measure_context", (), "" if machine.gpus else "it needs a GPU"
    )
    yield Check(SHORT_STEPS, "timings.steps:time_steps", (workloads.short_texts(bool(machine.gpus)), "fp32"))
    for name, (model, no_room) in models.items():
        precision = workloads.fastest_precision(machine)
        yield Check(f"steps, {name}", "timings.steps:time_steps", (model, precision), no_room)
    for name, (model, no_room) in models.items():
        yield Check(f"cost of a pass, {name}", "timings.pass_cost:measure_pass", (model,), no_room)


def run_suite(isolation: Isolation, expects_gpu: bool = False, host: str = "") -> Iterator[Row]:
    """Yields a row for each check as it ends."""
    host, began = host or platform.node(), time.monotonic()
    result, machine = _find_devices(isolation, expects_gpu)
    yield Row(DRIVER, host, machine.device_name, time.monotonic() - began, result)
    for check in checks_for(machine):
        began = time.monotonic()
        if check.why_skipped:
            result = Result("skipped", check.why_skipped)
        else:
            # With several GPUs in sight, Trainer would spread over all.
            function, gpus = f"trials.selftest.{check.function}", machine.gpus[:1]
            result = isolation.run(
                function, machine, *check.args, seconds=SECONDS, gpus=gpus, advice=check.advice
            )
        yield Row(check.name, host, machine.device_name, time.monotonic() - began, result)


def run_on_node(expects_gpu: bool, host: str) -> Iterator[Row | None]:
    """Runs the suite as a Ray task, whose first item only says that it has started."""
    yield None
    with (
        tempfile.TemporaryDirectory(prefix="selftest") as folder,
        closing(Isolation(Path(folder))) as isolation,
    ):
        yield from run_suite(isolation, expects_gpu, host)


def _find_devices(isolation: Isolation, expects_gpu: bool) -> tuple[Result, Machine]:
    advice = "Check that nvidia-smi answers, and that torch is built for its driver. The rest ran on the CPU"
    found = isolation.run(_CHECK_DRIVER, expects_gpu, seconds=SECONDS, gpus=None, advice=advice)
    result, machine = (found, Machine()) if isinstance(found, Result) else found
    if result.status == "failed" and not machine.gpus and isolation.method == "fork":
        isolation.method = "spawn"  # The fork may be to blame.
        result, machine = _find_devices(isolation, expects_gpu)
        isolation.method = "spawn" if machine.gpus else "fork"
    return result, machine

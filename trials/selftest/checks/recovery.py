"""Checks that a run which meets real out-of-memory errors learns what a stock Trainer does."""

from dataclasses import replace
from typing import Any

import torch

from trials.selftest.memory import release, tensor_meter
from trials.selftest.results import Machine, Result
from trials.selftest.training import FP32_TOLERANCE, Update, make_trainer
from trials.selftest.workloads import Workload
from trials.units import MB

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# These are shares of the memory that a whole batch needs beyond a single row.
LIMIT_SHARE, BALLAST_SHARE = 0.75, 0.4
# In reduced precision the gap may be this many times that between a stock run and one in fp32.
ROUNDING_MARGIN = 3
MAX_TOLERANCE = 0.2
_REPORT = "and report it with the output of `selftest --json`"


def check_recovery(machine: Machine, workload: Workload, precision: str) -> Result:
    device = machine.device
    if precision == "fp16" and device == "cpu":
        return Result("skipped", "accelerate trains in fp16 only on an accelerator")
    if precision == "bf16" and not machine.has_bf16:
        return Result("skipped", f"{machine.device_name} has no bf16")
    with tensor_meter(device) as whole:
        stock = Update.of(make_trainer(workload, device, precision))
    least = _bytes_for_one_row(workload, device, precision)
    tolerance = FP32_TOLERANCE
    if precision != "fp32":
        release()
        rounding = Update.of(make_trainer(workload, device)).gap(stock)
        tolerance = min(max(tolerance, ROUNDING_MARGIN * rounding), MAX_TOLERANCE)
    release()
    span = max(whole.peak - least, 0)
    limit = least + int(span * LIMIT_SHARE)
    trainer = make_trainer(workload, device, precision, ours={"memory_limit": limit})
    ballast, dtypes = _Ballast(trainer, int(span * BALLAST_SHARE)), _dtypes_computed_by(trainer.model)
    gap = stock.gap(Update.of(trainer))
    ooms, settled, late = (
        trainer.oom_count,
        trainer.settled_batch_size,
        trainer.oom_count - ballast.ooms_before,
    )
    figures = {
        "limit_bytes": limit,
        "oom_count": ooms,
        "late_oom_count": late,
        "exactness": trainer.exactness,
    }
    figures |= {"batch_size": workload.batch_size, "settled_batch_size": settled}
    figures |= {"gap": gap, "tolerance": tolerance}
    under = f"{limit / MB:,.0f} MB" + (" of counted tensors" if device == "cpu" else "")
    if DTYPES[precision] not in dtypes:
        advice = "Unset ACCELERATE_MIXED_PRECISION, and check accelerate's version"
        return Result("failed", f"the model computed in {', '.join(map(str, dtypes))}", advice, figures)
    if not ooms:
        advice = "Do not rely on memory.limit or on shares here. Try again without PYTORCH_CUDA_ALLOC_CONF"
        return Result("failed", f"a limit of {under} caused no out-of-memory error", advice, figures)
    detail = (
        f"{ooms} OOMs under {under} ({late} mid-run), batch {workload.batch_size} settled at {settled}; "
        f"the update differs from stock's by {gap:.1e} (at most {tolerance:.1e})"
    )
    if gap > tolerance:
        advice = f"Do not rely on split batches in {precision} here. Set memory.on_oom: shrink, {_REPORT}"
        return Result("failed", detail, advice, figures)
    if not late:
        return Result("warning", detail, f"Only probes failed, and no step. Run it again, {_REPORT}", figures)
    return Result("passed", detail, figures=figures)


def _bytes_for_one_row(workload: Workload, device: str, precision: str) -> int:
    """Measures the longest row's second pass, which has the first one's gradients to hold."""
    longest = replace(workload, batch_size=2, lengths=(workload.lengths[1],) * 2)
    one_by_one: dict[str, Any] = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    with tensor_meter(device) as meter:
        make_trainer(longest, device, precision, max_steps=1, **one_by_one).train()
    return meter.peak_reserved


def _dtypes_computed_by(model: Any) -> set[torch.dtype]:
    dtypes: set[torch.dtype] = set()
    layer = next(each for each in model.modules() if isinstance(each, torch.nn.Linear))
    layer.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    return dtypes


class _Ballast:
    """Takes memory after the first step, so that a later step fails halfway, and not only the probes."""

    def __init__(self, trainer: Any, size: int) -> None:
        self.ooms_before = 0
        self._trainer, self._size = trainer, size
        self._held: torch.Tensor | None = None
        trainer.model.register_forward_pre_hook(self._take)  # The CPU's limit counts only within a pass.

    def _take(self, *_: Any) -> None:
        if self._held is None and self._trainer.state.global_step:
            self.ooms_before = self._trainer.oom_count
            release()  # A cached block that is larger than the ballast would stay reserved with it.
            self._held = torch.empty(self._size, dtype=torch.uint8, device=self._trainer.args.device)

"""Checks that one seed gives one result, in two processes and with dropout."""

from trials.selftest.child import Child
from trials.selftest.results import Machine, Result
from trials.selftest.training import FP32_TOLERANCE, Update, make_trainer
from trials.selftest.workloads import classifier


def check_seed(machine: Machine) -> Result:
    gap = _gap_between_runs(machine, is_deterministic=False)
    if gap == 0:
        return Result("passed", "two runs gave the same weights, bit for bit", figures={"gap": gap})
    forced = _gap_between_runs(machine, is_deterministic=True)
    figures = {"gap": gap, "gap_with_full_determinism": forced}
    detail = f"two runs' updates differ by {gap:.1e}, and by {forced:.2g} with full_determinism"
    if forced == 0 and gap <= FP32_TOLERANCE:  # Some CUDA kernels add up in no fixed order.
        advice = "That is rounding. To repeat a trial bit for bit, set training.full_determinism: true"
        return Result("warning", detail, advice, figures)
    advice = (
        "Compare settings over several seeds (search.finalists), and look for ECC errors in nvidia-smi -q"
    )
    return Result("failed", detail, advice, figures)


def _gap_between_runs(machine: Machine, is_deterministic: bool) -> float:
    updates = []
    for _ in range(2):
        with Child() as run:
            updates.append(run.call(_train, machine, is_deterministic))
    return updates[0].gap(updates[1])


def _train(machine: Machine, is_deterministic: bool) -> Update:
    workload, device = classifier(machine), machine.device
    return Update.of(
        make_trainer(workload, device, ours={}, has_dropout=True, full_determinism=is_deterministic)
    )

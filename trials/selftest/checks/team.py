"""Checks that two devices which share each batch learn what a stock Trainer does on one."""

import os
import sys
import tempfile
from contextlib import ExitStack

from torch.distributed import FileStore

from trials.batching.team import Team
from trials.selftest.child import Child
from trials.selftest.results import Machine, Result
from trials.selftest.training import FP32_TOLERANCE, Update, make_trainer
from trials.selftest.workloads import classifier

RANKS = 2
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def check_team(machine: Machine) -> Result:
    """Uses NCCL on the first two GPUs, or gloo on the CPU."""
    sockets = {name: os.environ.get(name, _LOOPBACK) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ranks = []
        for rank in range(RANKS):
            own_gpu = {"CUDA_VISIBLE_DEVICES": ",".join(machine.gpus[rank : rank + 1])}
            ranks.append(stack.enter_context(Child(sockets | own_gpu)))
            ranks[-1].submit(_train_as_rank, machine, rank, f"{folder}/store")
        first, second = Child.results(ranks)
    stock = Update.of(make_trainer(classifier(machine), machine.device))
    between, gap = first.gap(second), stock.gap(first)
    figures = {"gap_between_ranks": between, "gap": gap, "tolerance": FP32_TOLERANCE}
    detail = f"the ranks' updates differ by {between:.2g}, and from stock's on one device by {gap:.1e}"
    if between > 0 or gap > FP32_TOLERANCE:
        advice = (
            "Keep resources.workers at 1 here. If NCCL_P2P_DISABLE=1 cures it, check the host's IOMMU and ACS"
        )
        return Result("failed", detail, advice, figures)
    return Result("passed", detail, figures=figures)


def _train_as_rank(machine: Machine, rank: int, store: str) -> Update:
    team = Team(rank, RANKS, FileStore(store, RANKS), machine.device)
    return Update.of(make_trainer(classifier(machine), machine.device, ours={"team": team}))

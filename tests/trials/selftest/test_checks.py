"""Each check fails on the fault that it looks for. The command's own test shows that they pass without."""

import itertools
import os
from types import SimpleNamespace

import pytest
import torch

from trials.batching import AutoBatchTrainer
from trials.batching.gradients.accumulation import Gradients
from trials.batching.memory.device import CpuMemory
from trials.batching.microbatch.batch import MicroBatches
from trials.batching.team.collectives import Collectives
from trials.selftest import training, workloads
from trials.selftest.checks import pruning, recovery, seed, team
from trials.selftest.child import Child, ChildFailed
from trials.selftest.results import Machine
from trials.selftest.timings import context
from trials.units import MB

CPU = Machine()
BERT = workloads.classifier(CPU)


def failed(result, text):
    assert (result.status, text in result.detail, bool(result.advice)) == ("failed", True, True), result


def spoil_gradients(monkeypatch, factor):
    """Multiplies our Trainer's gradients by `factor(trainer)` after each step."""
    step = AutoBatchTrainer.training_step

    def spoiled(trainer, model, *args):
        loss, by = step(trainer, model, *args), factor(trainer)
        for parameter in model.parameters():
            parameter.grad *= by
        return loss

    monkeypatch.setattr(AutoBatchTrainer, "training_step", spoiled)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_recovery_fails_if_an_oom_loses_one_micro_batch(monkeypatch, precision):
    add_split = Gradients.add_split

    def lossy(gradients, split, *args, **kwargs):
        if gradients.loss.trainer.state.global_step == 1:
            split = MicroBatches(split.batch, split.groups[1:], split.trim)
        return add_split(gradients, split, *args, **kwargs)

    monkeypatch.setattr(Gradients, "add_split", lossy)
    failed(recovery.check_recovery(CPU, BERT, precision), "differs from stock's")


def test_recovery_fails_on_weights_that_are_not_finite(monkeypatch):
    spoil_gradients(monkeypatch, lambda trainer: float("nan") if trainer.state.global_step == 2 else 1)
    failed(recovery.check_recovery(CPU, BERT, "fp32"), "differs from stock's by inf")


def test_recovery_fails_if_the_limit_has_no_effect(monkeypatch):
    start = CpuMemory.__init__
    monkeypatch.setattr(CpuMemory, "__init__", lambda self, device, _, held: start(self, device, None, held))
    failed(recovery.check_recovery(CPU, BERT, "fp32"), "caused no out-of-memory error")


def test_recovery_fails_if_the_precision_was_not_used(monkeypatch):
    def in_fp32(workload, device, precision="fp32", **options):
        return training.make_trainer(workload, device, **options)

    monkeypatch.setattr(recovery, "make_trainer", in_fp32)
    failed(recovery.check_recovery(CPU, BERT, "bf16"), "computed in torch.float32")


def test_a_precision_that_the_gpu_lacks_is_skipped():
    result = recovery.check_recovery(Machine(("0",), "Tesla T4", has_bf16=False), BERT, "bf16")
    assert (result.status, result.detail) == ("skipped", "Tesla T4 has no bf16")


def test_a_run_that_learns_nothing_matches_no_other():
    frozen = training.Update.of(training.make_trainer(BERT, "cpu", learning_rate=0.0))
    with pytest.raises(ValueError, match="changed the weights by 0"):
        frozen.gap(frozen)


def test_the_fp16_scaler_starts_low(monkeypatch):
    trainer = SimpleNamespace(accelerator=SimpleNamespace(scaler=torch.amp.GradScaler("cpu")))
    monkeypatch.setattr(training, "Trainer", lambda *parts: trainer)
    assert training.make_trainer(BERT, "cpu").accelerator.scaler.scale(torch.ones(())) == training.LOSS_SCALE


def test_pruning_fails_if_a_collapsed_run_keeps_its_model(monkeypatch):
    kept, train = [], AutoBatchTrainer.train
    monkeypatch.setattr(AutoBatchTrainer, "train", lambda self: (kept.append(self.model), train(self)))
    failed(pruning.check_pruning(CPU), "collapsed runs left")


def test_pruning_fails_if_a_trials_process_lives_on(monkeypatch):
    alive = []
    monkeypatch.setattr(pruning, "SECONDS_TO_RETURN", 0)
    monkeypatch.setattr(Child, "__exit__", lambda self, *_: alive.append(self))
    try:
        failed(pruning.check_pruning(CPU), "a killed trial held")
    finally:
        for child in alive:
            child.close()


def test_pruning_fails_if_nothing_collapses(monkeypatch):
    monkeypatch.setattr(pruning, "LIMIT_IN_WEIGHTS", 1000)
    with pytest.raises(ChildFailed, match="a whole batch ran under a limit"):
        pruning.check_pruning(CPU)


def test_the_seed_check_fails_if_dropout_ignores_the_seed(monkeypatch):
    train = AutoBatchTrainer.train
    monkeypatch.setattr(AutoBatchTrainer, "train", lambda self: (torch.manual_seed(os.getpid()), train(self)))
    failed(seed.check_seed(CPU), "two runs' updates differ")


def test_rounding_that_full_determinism_cures_is_a_warning(monkeypatch):
    spoil_gradients(
        monkeypatch, lambda trainer: 1 + (os.getpid() % 97) * 5e-6 * (not trainer.args.full_determinism)
    )
    result = seed.check_seed(CPU)
    assert result.status == "warning" and "training.full_determinism" in result.advice


def test_two_ranks_over_gloo_match_a_stock_trainer():
    result = team.check_team(CPU)
    assert (result.status, result.figures["gap_between_ranks"]) == ("passed", 0)


def test_the_team_check_fails_if_a_transfer_is_corrupted(monkeypatch):
    all_reduce = Collectives.all_reduce

    def corrupted(collectives, tensors):
        all_reduce(collectives, tensors)
        for matrix in itertools.islice((each for each in tensors if each.ndim == 2), 3):
            matrix.zero_()

    monkeypatch.setattr(Collectives, "all_reduce", corrupted)
    failed(team.check_team(CPU), "from stock's on one device")


def test_one_ranks_error_ends_the_wait_for_the_other(monkeypatch):
    join = team.Team
    monkeypatch.setattr(team, "Team", lambda rank, *rest: join(rank and 5, *rest))
    with pytest.raises(ChildFailed, match="rank must be 0 or more"):
        team.check_team(CPU)


@pytest.mark.parametrize(("used", "status"), [(600, "measured"), (900, "warning")])
def test_a_context_that_is_larger_than_assumed_is_a_warning(monkeypatch, used, status):
    readings = iter([1000 * MB, (1000 + used) * MB])
    monkeypatch.setattr(context, "used_bytes", lambda device: next(readings))
    result = context.measure_context(CPU)
    assert (result.status, result.detail) == (status, f"{used} MB; sharing assumes 700 MB")

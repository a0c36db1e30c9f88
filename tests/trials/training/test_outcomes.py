import errno
import math
from dataclasses import replace

import pytest
import torch
from transformers import TrainerCallback

from tests.trials.training.support import CUDA_OOM, OwnLoss, Pairs, make_rows, parts, run
from trials.batching.memory.share import CUDA_CONTEXT_BYTES
from trials.errors import InputError
from trials.spec import MemorySpec
from trials.training.setup.trainer import limit_for_share

GB = 10**9


def test_a_training_loss_that_is_not_a_number_ends_the_trial_and_keeps_the_best_weights(trial):
    class Exploding(OwnLoss):
        def loss_of(self, model, inputs, logits):
            explodes = model.training and self.state.global_step >= 3
            return super().loss_of(model, inputs, logits) * (math.nan if explodes else 1)

    ran = trial(lambda _: parts(trainer_class=Exploding), {"num_train_epochs": 9}, expect="diverged")
    assert ran.ended.reason == (
        "the training loss was nan for 3 steps in a row, up to step 6. Try a lower training.learning_rate"
    )
    assert len(ran.scores) == 1
    assert ran.saved.isfinite().all()


@pytest.mark.parametrize("sets", [make_rows(4), {"near": make_rows(4)}], ids=["one set", "named sets"])
def test_weights_that_are_not_numbers_cannot_win_on_another_metric(trial, sets):
    metric = "near_accuracy" if isinstance(sets, dict) else "accuracy"
    training = {"learning_rate": math.inf, "max_steps": 1}
    ran = trial(lambda _: parts(eval_dataset=sets), training, "diverged", metric=metric, goal="maximize")
    assert "the validation loss was nan at step 1" in ran.ended.reason
    assert not ran.spec.model_dir.exists()


def test_a_collapse_says_what_fits_and_what_to_change(trial):
    ran = trial(lambda _: parts(Pairs(max_rows=2)), memory={"min_batch_size": 8}, expect="collapsed")
    assert ran.ended.reason.startswith(
        "only 2 rows fit at length 12, under the minimum of 8. memory.rescue would not help: the model does "
        "not support activation checkpointing. To make it fit, use a device with more "
        "memory, shorten the rows, or lower memory.min_batch_size to 2. Cause: "
    )
    assert CUDA_OOM in ran.ended.reason
    assert (ran.witness.steps, ran.last.optimizer_steps, ran.series("settled_batch_size")) == (0, 0, [2])


@pytest.mark.parametrize(
    ("limit", "advice"),
    [
        (120_000, "more rows. To make it fit, raise memory.limit, or lower data.max_length"),
        (10_000, "raise memory.limit, or choose a smaller model or model.lora"),
    ],
)
def test_a_built_in_task_collapses_under_a_real_limit(classifier, limit, advice):
    ran = run(replace(classifier(), memory=MemorySpec(16, limit)), expect="collapsed")
    assert advice in ran.ended.reason
    assert ran.witness.steps == 0


def test_a_model_too_big_to_build_collapses(trial):
    def build(settings):
        raise torch.OutOfMemoryError(CUDA_OOM)

    ran = trial(build, expect="collapsed")
    assert ran.ended.reason.startswith("no row fits")
    assert (ran.last.settled_batch_size, ran.last.oom_count) == (0, 1)


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (RuntimeError("CUDA error: device-side assert triggered"), "crash"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "crash"),
        (RuntimeError("NCCL error: Cuda failure 2 'out of memory'"), "memory"),
        (OSError(errno.ENOSPC, "No space left on device"), "storage"),
        (torch.OutOfMemoryError(CUDA_OOM), None),
        (ValueError("a bug"), None),
    ],
)
def test_faults_that_are_not_the_trials_own_are_told_apart(trial, error, fault):
    class Failing(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            raise error

    ended = trial(lambda _: parts(callbacks=[Failing()]), expect="failed").ended
    assert (ended.fault, str(error) in ended.reason) == (fault, True)


def test_an_error_in_a_pass_that_poisons_the_device_is_not_retried(trial):
    micro_batches = []

    class Poisoned(OwnLoss):
        def loss_of(self, model, inputs, logits):
            micro_batches.append(len(logits))
            raise RuntimeError("CUDA error: device-side assert triggered")

    assert trial(lambda _: parts(trainer_class=Poisoned), expect="failed").ended.fault == "crash"
    assert len(micro_batches) == 1


@pytest.mark.parametrize(
    ("limit", "share", "expected"),
    [
        (None, 1, None),
        (GB, 1, GB),
        (None, 0.5, 8 * GB - CUDA_CONTEXT_BYTES),
        (GB, 0.5, GB),
        (12 * GB, 0.5, 8 * GB - CUDA_CONTEXT_BYTES),
    ],
)
def test_a_share_of_a_gpu_is_capped(limit, share, expected):
    assert limit_for_share(limit, share, 16 * GB) == expected


def test_a_share_too_small_for_a_context_is_refused():
    with pytest.raises(InputError, match="Raise the share"):
        limit_for_share(None, 0.04, 16 * GB)


def test_a_killed_loader_process_is_a_crash_that_restarts_the_trial(trial):
    class Killed(OwnLoss):
        def loss_of(self, model, inputs, logits):
            raise RuntimeError("DataLoader worker (pid 12) is killed by signal: Killed.")

    assert trial(lambda _: parts(trainer_class=Killed), expect="failed").ended.fault == "crash"


def test_a_model_that_took_no_step_gets_no_score(trial):
    training = {"dataloader_drop_last": True, "batch_size": 32, "max_steps": 2}
    ran = trial(lambda _: parts(), training, expect="failed")
    assert ran.ended.cause.startswith("the training data gave no batch, so no step was taken")

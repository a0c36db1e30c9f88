"""Tests real CUDA out-of-memory errors. Run them with `pytest -m gpu tests/trials/batching`."""

import gc
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerCallback

from tests.trials.batching.ranks import on_ranks, outcome
from tests.trials.batching.support import build_model, make_rows, make_trainer, trained_stock, weight_gap
from trials.batching import BatchCollapsed
from trials.batching.memory.share import CUDA_CONTEXT_BYTES, SHARE, ShareOutgrown

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

LIMIT_MB = 800


def options(**args):
    """A whole batch's logits take 64 * 128 * 30,000 * 4 bytes, or 983 MB, several times over."""
    return {
        "model": build_model("llama", vocab_size=30_000, hidden_size=64),
        "rows": make_rows("llama", 300, lengths=(100, 128)),
        "args": {"use_cpu": False, "per_device_train_batch_size": 64, "per_device_eval_batch_size": 64}
        | args,
    }


def limited(folder, min_batch_size=1, **args):
    return make_trainer(
        folder, memory_limit=f"{LIMIT_MB}MB", min_batch_size=min_batch_size, **options(**args)
    )


def release():
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def clean_device():
    release()
    torch.cuda.reset_peak_memory_stats()


@pytest.mark.parametrize(
    ("args", "tolerance"),
    [({}, 1e-5), ({"gradient_checkpointing": True}, 1e-5), ({"bf16": True}, 2e-3), ({"fp16": True}, 2e-3)],
    ids=["fp32", "checkpointing", "bf16", "fp16"],
)
def test_a_limited_run_matches_a_stock_trainer(tmp_path, args, tolerance):
    trainer = limited(tmp_path, **args)
    trainer.train()
    assert 0 < trainer.settled_batch_size < 64
    assert (trainer.exactness, trainer.oom_count > 0) == ("exact", True)
    assert trainer.peak_memory_mb <= LIMIT_MB
    stock = trained_stock(tmp_path, **options(**args))  # so the limit has been lifted again
    assert weight_gap(stock, trainer) < tolerance


def test_a_rescued_run_matches_a_stock_trainer_with_dropout_on(tmp_path):
    """The 24 layers keep over 1.5 GB of activations, and their inputs take 50 MB."""

    def deep():
        shape = {"num_hidden_layers": 24, "hidden_size": 64, "intermediate_size": 1024}
        model, rows = build_model("bert", dropout=0.1, **shape), make_rows("bert", 128, lengths=(128, 128))
        return {"model": model, "rows": rows, "args": options(max_steps=2)["args"]}

    trainer = make_trainer(tmp_path, memory_limit=f"{LIMIT_MB}MB", min_batch_size=64, rescue=True, **deep())
    trainer.train()
    assert (trainer.was_rescued, trainer.settled_batch_size) == (True, 64)
    assert trainer.peak_memory_mb <= LIMIT_MB
    assert weight_gap(trained_stock(tmp_path, **deep()), trainer) < 1e-5


def test_a_share_is_outgrown_and_not_split_and_the_measured_need_is_enough(tmp_path):
    SHARE.start(1, limit=None)
    alone = make_trainer(tmp_path, **options())
    alone.train()
    needed = SHARE.needed_bytes()
    try:
        SHARE.resize((LIMIT_MB * 10**6 + CUDA_CONTEXT_BYTES) / SHARE.device_bytes)
        with pytest.raises(ShareOutgrown):
            make_trainer(tmp_path, **options()).train()
        release()
        SHARE.resize(needed / SHARE.device_bytes)
        shared = make_trainer(tmp_path, **options())
        shared.train()
    finally:
        SHARE.resize(1)
        SHARE.__init__()
    assert (shared.settled_batch_size, shared.oom_count) == (64, 0)
    assert weight_gap(alone, shared) < 1e-5


def test_memory_taken_later_lowers_the_size(tmp_path):
    trainer = limited(tmp_path)

    class Neighbour(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                self.size_before = trainer.settled_batch_size
                torch.cuda.empty_cache()
                self.ballast = torch.empty(300_000_000, dtype=torch.uint8, device="cuda")

    neighbour = Neighbour()
    trainer.add_callback(neighbour)
    trainer.train()
    assert 0 < trainer.settled_batch_size < neighbour.size_before
    assert weight_gap(trained_stock(tmp_path, **options()), trainer) < 1e-5


def test_evaluation_recovers(tmp_path):
    rows = make_rows("llama", 100, 1, lengths=(100, 128))
    trainer = limited(tmp_path)
    loss = trainer.evaluate(rows)["eval_loss"]
    assert trainer.settled_eval_batch_size < 64
    assert loss == pytest.approx(make_trainer(tmp_path, **options()).evaluate(rows)["eval_loss"], abs=1e-4)


def test_trainers_memory_metrics_show_the_runs_peak(tmp_path):
    metrics = limited(tmp_path, skip_memory_metrics=False).train().metrics
    assert 0 < metrics["train_mem_gpu_peaked_delta"] <= LIMIT_MB * 10**6


def test_six_stopped_runs_leave_the_memory_as_it_was(tmp_path):
    def stopped_run():
        trainer = limited(tmp_path, min_batch_size=64)
        with pytest.raises(BatchCollapsed):
            trainer.train()
        size = trainer.settled_batch_size
        del trainer
        release()
        return size, torch.cuda.memory_allocated()

    stopped_run()  # cuBLAS keeps a workspace from its first use
    runs = [stopped_run() for _ in range(7)]
    assert runs == [runs[0]] * 7


def train_with_one_rank_limited(team, folder):
    trainer = make_trainer(
        folder, team=team, memory_limit=f"{LIMIT_MB}MB" if team.rank else None, **options()
    )
    trainer.train()
    return outcome(trainer)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_over_nccl_match_one(tmp_path):
    first, second = on_ranks(2, train_with_one_rank_limited, tmp_path, device="cuda")
    assert 0 < first.settled_batch_size == second.settled_batch_size < 32
    assert weight_gap(first, second) == 0
    (stock,) = on_ranks(1, train_stock, tmp_path, device="cuda")
    assert weight_gap(stock, first) < 1e-5


def train_stock(team, folder):
    """In a process that sees one GPU, since Trainer would spread over all."""
    return SimpleNamespace(model=trained_stock(folder, **options()).model.cpu())

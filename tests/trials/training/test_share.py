"""A share of a GPU never decides a micro-batch. The GPU here is a logical one, as large as the limit."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerCallback

from tests.trials.training.support import CUDA_OOM, Pairs, collate, gap, make_spec, parts, run
from trials.batching.memory.share import CUDA_CONTEXT_BYTES, SHARE, Share, ShareOutgrown
from trials.records import Caveat, Measured, Progress, Usage
from trials.units import MB

GB = 1000 * MB


@pytest.fixture(autouse=True)
def the_share_ends_with_the_test():
    yield
    SHARE.__init__()


class Hungry(Pairs):
    """Takes 1 MB a row, or else `in_evaluation` MB."""

    def __init__(self, in_evaluation=1):
        super().__init__(dropout=0.2)
        self.in_evaluation = in_evaluation

    def forward(self, x1, x2, labels=None):
        torch.zeros(len(labels), 1 if self.training else self.in_evaluation, MB, dtype=torch.uint8)
        return super().forward(x1, x2, labels)


@pytest.fixture
def on_gpu(new_folder):
    def on_gpu(limit_mb, in_evaluation=1, **others):
        memory = {"limit_bytes": limit_mb * MB, "min_batch_size": 4}
        fields = {"gpus": 1, "checkpoint_seconds": 0, "memory": memory}
        return make_spec(new_folder(), lambda _: parts(Hungry(in_evaluation), **others), **fields)

    return on_gpu


def test_a_share_that_holds_the_measured_need_changes_nothing(on_gpu):
    alone = run(on_gpu(100))
    usage = alone.of(Usage)[-1]
    assert (usage.share, usage.device_bytes) == (1, 100 * MB)
    assert 10 * MB < usage.needed_bytes < 11 * MB
    assert (
        sum(each.examples for each in alone.of(Usage)) == 6 + 8 + 6
    )  # Warm-up and new epochs are not timed.
    shared = run(on_gpu(100), share=lambda: usage.needed_bytes / usage.device_bytes)
    assert (gap(alone, shared), shared.scores) == (0, alone.scores)


@pytest.mark.parametrize("share", [0.02, 0.06], ids=["it would collapse", "it would split"])
def test_a_share_that_is_too_small_leaves_no_trace_in_the_record(on_gpu, share):
    outgrown = run(on_gpu(100), expect="failed", share=lambda: share)
    assert outgrown.ended.fault == "share"
    assert not outgrown.of(Progress) and not outgrown.of(Measured)


def test_a_trial_that_outgrows_its_share_goes_on_from_its_checkpoint_to_the_same_weights(on_gpu):
    alone, spec = run(on_gpu(100, in_evaluation=5)), on_gpu(100, in_evaluation=5)
    outgrown = run(spec, expect="failed", share=lambda: 0.25)
    assert (outgrown.ended.fault, outgrown.witness.steps) == ("share", 3)
    larger = run(replace(spec, has_lost_share=True), share=lambda: 0.5)
    assert "goes on from its checkpoint at step 2" in larger.notices
    assert (gap(alone, larger), larger.scores, larger.last.oom_count) == (0, alone.scores, 0)


def masking(rows):
    batch = collate(rows)
    batch["x1"]["input_ids"] *= torch.rand(batch["x1"]["input_ids"].shape) > 0.3
    return batch


def seldom_reversing(rows):
    return collate(rows[::-1] if random.random() < 0.05 else rows)


@pytest.mark.parametrize("collator", [masking, seldom_reversing])
def test_a_trial_whose_data_draws_at_random_starts_over_to_get_the_same_weights(on_gpu, collator):
    alone, spec = (on_gpu(100, in_evaluation=5, data_collator=collator) for _ in range(2))
    alone = run(alone)
    run(spec, expect="failed", share=lambda: 0.25)
    larger = run(replace(spec, has_lost_share=True), share=lambda: 0.5)
    assert "starts over" in larger.notices
    assert (gap(alone, larger), larger.scores) == (0, alone.scores)


def test_under_pbt_such_a_trial_keeps_its_checkpoint_and_gets_a_caveat(on_gpu):
    spec = replace(on_gpu(100, in_evaluation=5, data_collator=masking), pause_at_epoch=2)
    run(spec, expect="failed", share=lambda: 0.25)
    larger = run(replace(spec, has_lost_share=True), share=lambda: 0.5)
    assert "goes on from its checkpoint" in larger.notices
    assert "other random draws" in larger.of(Caveat)[0].text


def test_an_oom_in_a_checkpoint_is_the_shares_fault_too(on_gpu, monkeypatch):
    def write(trainer):
        raise torch.OutOfMemoryError(CUDA_OOM)

    monkeypatch.setattr("trials.training.callbacks.checkpoint.write_checkpoint", write)
    assert run(on_gpu(100), expect="failed", share=lambda: 0.5).ended.fault == "share"


def test_a_trial_that_runs_out_of_memory_alone_needs_the_whole_gpu(on_gpu):
    alone = run(on_gpu(6))
    assert alone.last.settled_batch_size == 5
    assert alone.of(Usage)[0].needed_bytes == 6 * MB


def test_a_new_share_is_confirmed_at_the_end_of_the_step(on_gpu):
    told = iter([1, 1, 1, 0.5])
    shared = run(on_gpu(100), share=lambda: next(told, 0.5))
    assert [each.share for each in shared.of(Usage)][:2] == [1, 0.5]
    assert shared.of(Usage)[1].steps == 1


@pytest.mark.parametrize(("share", "fault"), [(0.5, "share"), (1, None)])
def test_an_oom_where_nothing_can_be_redone_is_the_shares_fault_if_there_is_one(on_gpu, share, fault):
    class Greedy(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            raise torch.OutOfMemoryError(CUDA_OOM)

    assert run(on_gpu(100, callbacks=[Greedy()]), expect="failed", share=lambda: share).ended.fault == fault


@pytest.fixture
def cuda(monkeypatch):
    """Answers for a GPU of 10 GB, on which this process has reserved 1 GB."""
    gpu = SimpleNamespace(total_memory=10 * GB, free=9 * GB, fractions=[])
    answers = {
        "is_available": lambda: True,
        "get_device_properties": lambda index: gpu,
        "empty_cache": lambda: None,
        "set_per_process_memory_fraction": lambda fraction, index: gpu.fractions.append(fraction),
        "mem_get_info": lambda index: (gpu.free, gpu.total_memory),
        "memory_reserved": lambda index: GB,
        "max_memory_reserved": lambda index: GB,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return gpu


def test_on_cuda_a_share_leaves_room_for_the_context_and_keeps_to_the_limit(cuda):
    share = Share()
    share.start(0.2, limit=4 * GB)
    share.resize(0.6)
    share.resize(1)
    assert cuda.fractions == pytest.approx([(2 * GB - CUDA_CONTEXT_BYTES) / (10 * GB), 0.4, 0.4])
    assert share.needed_bytes() == 1.25 * GB + CUDA_CONTEXT_BYTES


def test_on_cuda_an_oom_at_the_limit_is_the_trials_own_unless_a_neighbour_has_taken_the_memory(cuda):
    share, error = Share(), torch.OutOfMemoryError(CUDA_OOM)
    share.start(0.5, limit=2 * GB)
    share.on_oom(error)
    assert share.needed_bytes() == 2 * GB + CUDA_CONTEXT_BYTES
    cuda.free = GB // 2
    with pytest.raises(ShareOutgrown):
        share.on_oom(error)


def test_on_cuda_no_room_for_the_context_is_the_shares_fault(cuda, monkeypatch):
    share, error = Share(), RuntimeError("CUDA error: out of memory")
    share.start(0.5, limit=2 * GB)

    def fail(index):
        raise error

    monkeypatch.setattr(torch.cuda, "mem_get_info", fail)
    assert share.may_have_caused(error)
    assert not share.may_have_caused(KeyError("a bug"))

"""A trial's record says that it was rescued, also after a restart."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.trials.tasks import support as built_in
from tests.trials.training.support import gap, run
from trials.records import Measured
from trials.spec import MemoryHint, MemorySpec
from trials.training import jobs
from trials.training.callbacks.reporter import RESCUED

ADAPTED = (built_in.LORA, "training.max_steps=3", "training.batch_size=8", "metric=loss")


@pytest.fixture
def squeezed(monkeypatch):
    """Lets one row fit in training, or four under activation checkpointing."""
    build_trainer = jobs.build_trainer

    def squeeze(rows, body, args, kwargs):
        if body.training and len(kwargs["input_ids"]) > rows * (4 if body.gradient_checkpointing else 1):
            raise torch.OutOfMemoryError("CUDA out of memory")

    def build(spec, *args):
        trainer, rows = build_trainer(spec, *args), 2 if spec.task == "preference" else 1
        trainer.model.get_decoder().register_forward_pre_hook(partial(squeeze, rows), with_kwargs=True)
        return trainer

    def run_squeezed(spec, **options):
        with monkeypatch.context() as patch:
            patch.setattr(jobs, "build_trainer", build)
            return run(spec, **options)

    monkeypatch.setattr("trials.batching.memory.device.DeviceMemory.release", lambda self: None)
    return run_squeezed


@pytest.fixture
def language_model(new_folder, base_model):
    def language_model(task="causal-lm", **memory):
        spec = built_in.make_spec(new_folder(), task, base_model("llama"), *ADAPTED)
        return replace(spec, memory=MemorySpec(min_batch_size=3, **memory))

    return language_model


@pytest.mark.parametrize("task", ["causal-lm", "chat", "preference"])
def test_a_rescued_language_model_trains_as_with_ample_memory(language_model, squeezed, task):
    ample, rescued = run(language_model(task, rescue=True)), squeezed(language_model(task, rescue=True))
    assert (ample.last.was_rescued, RESCUED in ample.notices) == (False, False)
    assert (rescued.last.was_rescued, rescued.notices.count(RESCUED)) == (True, 1)
    assert (set(rescued.series("settled_batch_size")), rescued.last.exactness) == ({4}, "exact")
    assert gap(ample, rescued) < 1e-6
    assert rescued.scores == pytest.approx(ample.scores)


def test_a_collapse_gives_the_same_advice_from_earlier_measurements(language_model, squeezed):
    first = squeezed(language_model(), expect="collapsed")
    assert "minimum of 3. With memory.rescue: true, 4 rows would fit. To make it fit" in first.ended.reason
    assert (first.series("settled_batch_size"), first.last.was_rescued) == ([1], False)
    known = {"cpu": MemoryHint(first.of(Measured)[-1].findings, is_trusted=True)}
    second = run(language_model(known=known), expect="collapsed")
    assert second.ended.reason.partition("Cause")[0] == first.ended.reason.partition("Cause")[0]


def test_a_trial_that_resumes_with_more_memory_still_says_so(language_model, squeezed):
    spec = language_model(rescue=True)
    squeezed(spec, stop_at=1)
    resumed = run(spec)
    assert (resumed.last.was_rescued, resumed.last.settled_batch_size) == (True, 8)

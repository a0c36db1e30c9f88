import json
import resource
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import EarlyStoppingCallback

from tests.trials.training.support import SGD, Pairs, Stream, gap, make_rows, make_spec, parts, run
from trials.spec import MemorySpec
from trials.training.callbacks.checkpoint import newest_checkpoint

MID_EPOCH, EPOCHS_EDGE = 4, 3


def squeezed(**others):
    """Shared towers, dropout and split batches."""
    return lambda _: parts(Pairs(dropout=0.3, max_rows=3), **others)


def scheduled(make_factor):
    def build(settings):
        made = squeezed()(settings)
        optimizer = torch.optim.AdamW(made["model"].parameters(), lr=0.05)
        return made | {"optimizers": (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, make_factor()))}

    return build


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(make_spec(tmp_path_factory.mktemp("unbroken"), squeezed()))


@pytest.fixture(scope="module")
def stopped_folder(tmp_path_factory):
    spec = make_spec(tmp_path_factory.mktemp("stopped"), squeezed(), checkpoint_seconds=0)
    return run(spec, stop_at=4).spec.directory


@pytest.fixture
def stopped(stopped_folder, new_folder):
    """Returns the spec of a trial with checkpoints at steps 3 and 4."""
    return make_spec(shutil.copytree(stopped_folder, new_folder()), squeezed())


def assert_resumes_exactly(new_spec, *stops, unbroken=None):
    unbroken, spec = unbroken or run(new_spec()), new_spec()
    pieces = [run(spec, stop) for stop in (*stops, None)]
    assert f"goes on from its checkpoint at step {stops[-1]}" in pieces[-1].notices
    assert gap(pieces[-1], unbroken) == 0
    assert [score for piece in pieces for score in piece.scores] == unbroken.scores
    assert torch.equal(pieces[-1].saved, unbroken.saved)
    for count in ("examples_seen", "optimizer_steps", "settled_batch_size"):
        assert getattr(pieces[-1].last, count) == getattr(unbroken.last, count)
    return unbroken


@pytest.mark.parametrize(
    ("build", "training"),
    [
        (squeezed(), {}),
        (squeezed(), {"eval_steps": 2, "eval_on_start": True, "optim": "lamb"}),
        (scheduled(lambda: lambda step: numpy.cos(step / 9)), {}),
        (lambda _: parts(Pairs(dropout=0.3), train_dataset=Stream()), {"max_steps": 8}),
        (lambda _: parts() | {"model": None, "model_init": lambda: Pairs(0.3, 3)}, {}),
    ],
    ids=["shared towers", "eval_steps and LAMB", "ready-made schedule", "stream", "model_init"],
)
def test_a_script_resumes_bit_for_bit(new_folder, build, training):
    def new_spec():
        return make_spec(new_folder(), build, training)

    unbroken = assert_resumes_exactly(new_spec, EPOCHS_EDGE)
    assert_resumes_exactly(new_spec, MID_EPOCH, unbroken=unbroken)


def test_a_split_stream_resumes_with_the_same_examples(trial):
    """It settles on its new first batch, so its micro-batches, and with them dropout's masks, may differ."""

    def build(settings):
        return parts(Pairs(max_rows=3), train_dataset=Stream())

    training = SGD | {"max_steps": 8}
    assert gap(run(trial(build, training, stop_at=MID_EPOCH).spec), trial(build, training)) < 1e-6


def test_it_resumes_after_every_step(new_folder, unbroken):
    assert_resumes_exactly(lambda: make_spec(new_folder(), squeezed()), 1, 2, 3, 4, 5, unbroken=unbroken)


def test_early_stopping_keeps_its_count(new_folder):
    def build(settings):
        return squeezed(callbacks=[EarlyStoppingCallback(3)])(settings)

    def new_spec():
        return make_spec(new_folder(), build, {"num_train_epochs": 30, "learning_rate": 0.2})

    unbroken = run(new_spec())
    steps = unbroken.last.optimizer_steps
    assert steps < 90
    assert_resumes_exactly(new_spec, steps - 4, steps - 3, unbroken=unbroken)


@pytest.mark.parametrize("lora", ["null", "{dropout: 0.2}"])
def test_a_built_in_task_resumes_bit_for_bit(classifier, lora):
    overrides = ["model.config.hidden_dropout_prob=0.2", "training.optim=adamw_torch", f"model.lora={lora}"]
    unbroken = assert_resumes_exactly(
        lambda: replace(classifier(*overrides), memory=MemorySpec(max_micro_batch=6)), EPOCHS_EDGE, MID_EPOCH
    )
    assert unbroken.last.settled_batch_size == 6


def test_weights_that_were_published_under_old_names_resume_too(classifier, base_model, tmp_path):
    folder = shutil.copytree(base_model("bert"), tmp_path / "old")
    weights = load_file(folder / "model.safetensors")
    renamed = {name.replace("Norm.weight", "Norm.gamma"): tensor.clone() for name, tensor in weights.items()}
    save_file(renamed, folder / "model.safetensors", metadata={"format": "pt"})
    assert_resumes_exactly(lambda: classifier(model=folder), MID_EPOCH)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def move_on(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"step": 5}))


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (truncate, "optimizer.pt"),
        (flip_a_bit, "model.safetensors"),
        (Path.unlink, "rng_state.pth"),
        (truncate, "manifest.json"),
        (Path.unlink, "manifest.json"),
        (move_on, "position.json"),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(stopped, unbroken, damage, name):
    newest = stopped.checkpoint_dirs[newest_checkpoint(stopped, print).slot]
    damage(newest / name)
    resumed = run(stopped)
    assert f"{newest} is damaged" in resumed.notices
    assert "checkpoint at step 3" in resumed.notices
    assert gap(resumed, unbroken) == 0


def test_with_both_damaged_it_begins_again(stopped, unbroken):
    for folder in stopped.checkpoint_dirs:
        truncate(folder / "model.safetensors")
    resumed = run(stopped)
    assert (resumed.notices.count("is damaged"), resumed.scores) == (2, unbroken.scores)


@contextmanager
def writes_fail_past(size):
    """The kernel refuses the write, as on a full disk, so each library fails in its own way."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def files_in(spec):
    return {path: path.read_bytes() for path in Path(spec.directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("size", "seconds", "what"),
    [(1000, 0, "a checkpoint"), (4000, 0, "a checkpoint"), (1000, float("inf"), "the model")],
    ids=["weights", "optimizer", "best model"],
)
def test_a_failed_write_keeps_the_last_good_state(trial, capsys, size, seconds, what):
    build = squeezed(eval_dataset=make_rows())  # so that each evaluation is the best yet
    spec = trial(build, stop_at=4, checkpoint_seconds=seconds).spec
    before = files_in(spec)
    with writes_fail_past(size):
        ended = run(spec, expect="failed").ended
    assert (ended.fault, ended.reason.startswith(f"cannot write {what} to ")) == ("storage", True)
    assert files_in(spec) == before
    assert gap(run(spec), trial(build)) == 0


def test_only_two_checkpoints_stay(trial):
    spec = trial(squeezed(), checkpoint_seconds=0).spec
    folders = {path.parent.name for path in files_in(spec)}
    assert folders == {"checkpoint-a", "checkpoint-b", "model"}


def test_changed_data_is_refused(trial):
    seeds = iter([0, 1])
    spec = trial(lambda _: parts(train_dataset=make_rows(seed=next(seeds))), stop_at=2).spec
    assert "data has changed" in run(spec, expect="failed").ended.reason


class Decay:
    def __init__(self, state):
        self.state = state

    def __call__(self, step):
        return 0.9**step


@pytest.mark.parametrize("state", [lambda: 1, Path("unloadable")])
def test_state_that_cannot_be_saved_or_loaded_costs_only_the_work(trial, state):
    build = scheduled(lambda: Decay(state))
    first = trial(build, stop_at=4)
    assert "cannot be checkpointed" in first.notices
    assert gap(run(first.spec), trial(build)) == 0


def test_a_device_poisoned_while_saving_is_a_crash(trial):
    class Poisoned:
        def __reduce__(self):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    ran = trial(scheduled(lambda: Decay(Poisoned())), expect="failed", checkpoint_seconds=0)
    assert ran.ended.fault == "crash"

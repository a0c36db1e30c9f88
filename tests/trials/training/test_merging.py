"""A trial stores only its adapter, and a later job merges it."""

import errno
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.trials.tasks.support import LORA, scoring_spec
from tests.trials.training.support import make_spec, run, scored_on_test
from trials.errors import InputError
from trials.prediction.predictor import Predictor, on_device
from trials.records import Caveat, Ended, Evaluated, Notice, Rejected, Stored
from trials.spec import MemorySpec
from trials.storage import Storage
from trials.training import jobs, merging, winner_check
from trials.training.callbacks.best_model import read_score_file
from trials.training.saving.adapter import Adapter
from trials.training.saving.room import lacks_room, weight_bytes

WEIGHTS = "adapter/adapter_model.safetensors"


@pytest.fixture
def unmerged(classifier):
    spec = classifier(LORA, "training.max_steps=1")
    assert jobs.train(spec, lambda record: None) == Ended("completed")
    return spec


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}


def merged(spec):
    records = []
    return merging.merge_job(spec, records.append), records


def test_no_frozen_weight_and_no_tokenizer_is_saved_or_checkpointed(classifier):
    options = ("model.lora.target_modules=[word_embeddings, query]", "training.eval_strategy=epoch")
    spec = run(classifier(*options), stop_at=4).spec
    configs = {"adapter/adapter_config.json", "adapter/config.json"}
    assert files(spec.model_dir).keys() == {WEIGHTS, "score.json", *configs}
    checkpoint = spec.checkpoint_dirs[0]
    assert not [name for name in files(checkpoint) if name.startswith(("tokenizer", "model", "README"))]
    for path in (spec.model_dir / WEIGHTS, checkpoint / "adapter_model.safetensors"):
        assert all("lora_" in name or "classifier" in name for name in load_file(path))


def test_a_merge_that_fails_or_is_killed_loses_nothing_and_a_second_changes_nothing(unmerged, monkeypatch):
    spec, adapter, score = unmerged, files(unmerged.model_dir), read_score_file(unmerged)["score"]

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    def kill_between_the_renames(self, temporary, folder):
        folder.rename(folder.with_suffix(".old"))
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "publish", fail)
        assert merged(spec)[0].fault == "storage"
        assert files(spec.model_dir) == adapter
        patch.setattr(Storage, "publish", kill_between_the_renames)
        with pytest.raises(SystemExit):
            merged(spec)

    assert merged(spec) == (Ended("completed"), [])
    model = files(spec.model_dir)
    assert model["score.json"] == adapter["score.json"] and not any("adapter" in name for name in model)
    assert list(spec.model_dir.parent.glob("model*")) == [spec.model_dir]
    assert scored_on_test(spec)["loss"] == pytest.approx(score, abs=1e-6)
    monkeypatch.setattr(merging, "built_in_components", fail)
    assert merged(spec) == (Ended("completed"), []) and files(spec.model_dir) == model


def test_predict_says_how_to_get_an_adapter_merged(unmerged):
    with pytest.raises(InputError, match=r"holds only an adapter.*--resume"):
        Predictor(unmerged.model_dir)


def test_a_merge_goes_through_the_bucket(unmerged, tmp_path):
    (bucket := tmp_path / "bucket" / "sweep").mkdir(parents=True)
    spec = replace(unmerged, storage=Storage(unmerged.model_dir.parent, bucket.parent.as_uri(), "sweep"))
    spec.storage.send(spec.model_dir)
    shutil.rmtree(spec.model_dir)
    assert merged(spec) == (Ended("completed"), [])
    shutil.rmtree(spec.model_dir)
    assert scored_on_test(spec)["loss"] == pytest.approx(read_score_file(spec)["score"], abs=1e-6)


@pytest.fixture
def too_large(classifier):
    """The merged weights alone fill the limit."""
    spec = run(classifier(LORA, "training.max_steps=1")).spec
    return replace(spec, memory=MemorySpec(limit_bytes=weight_bytes(spec.model_dir)))


def test_the_host_checks_merged_weights_that_do_not_fit_unless_it_is_too_slow(too_large, monkeypatch):
    records = []
    assert jobs.test(too_large, records.append) == Ended("completed")
    notice, tested = records
    assert isinstance(notice, Notice) and "the host checks them" in notice.text
    assert tested.metrics["loss"] == pytest.approx(read_score_file(too_large)["score"], abs=1e-6)

    monkeypatch.setattr(winner_check, "SECONDS_TO_JUDGE", -1)
    monkeypatch.setattr(winner_check, "MAX_SECONDS_ON_HOST", -1)
    assert jobs.test(too_large, records.append) == Ended("completed")
    [caveat] = records[3:]
    assert isinstance(caveat, Caveat) and "could not be checked: its merged weights do not fit" in caveat.text


@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_retrain_scores_them_on_the_host(too_large, monkeypatch, metric):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: torch.device("meta"))
    records = []
    assert jobs.score(scoring_spec(too_large, metric, gpus=1), records.append) == Ended("completed")
    assert len(records[0].statistics) == 21


def test_they_are_served_on_the_host_unless_a_limit_is_given(monkeypatch, caplog):
    class Large(torch.nn.Linear):
        def to(self, device):
            if device.type == "cuda":
                raise torch.OutOfMemoryError("CUDA out of memory")
            return self

    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: torch.device("cuda"))
    assert not on_device(Large(1, 1), None).training
    assert "do not fit on cuda, so it runs on the CPU" in caplog.text
    with pytest.raises(InputError, match=r"do not fit on cuda\. Free it"):
        on_device(Large(1, 1), 1000)


@pytest.mark.parametrize(
    ("gpus", "free", "lacks"), [(1, 2, False), (1, 1, True), (0.25, 4, True), (0, 1, False)]
)
def test_the_room_on_a_gpu_is_what_is_free_of_the_trials_share(tmp_path, monkeypatch, gpus, free, lacks):
    (tmp_path / "model.safetensors").write_bytes(bytes(100))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (free * 100, 400))
    assert lacks_room(make_spec(tmp_path, None, gpus=gpus), tmp_path) == lacks


def test_a_damaged_adapter_is_rejected(unmerged):
    path = unmerged.model_dir / WEIGHTS
    save_file({name: each.clone() for name, each in list(load_file(path).items())[1:]}, path)
    for _ in ("a weight is missing", "the file is cut short"):
        ended, records = merged(unmerged)
        assert records == [Rejected(ended.reason)] and "its saved adapter cannot be loaded" in ended.reason
        path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("goal", ["minimize", "maximize"])
def test_the_best_adapter_is_written_once(classifier, monkeypatch, goal):
    spec = replace(classifier(LORA, "training.eval_steps=2", "training.eval_strategy=steps"), goal=goal)
    writes, write = [], Adapter.write
    monkeypatch.setattr(Adapter, "write", lambda *given: writes.append(write(*given)))
    ran = run(spec)
    assert ran.scores[1] < ran.scores[0]
    assert [each.is_held for each in ran.of(Evaluated)] == [True, True, False] and len(writes) == 1
    best = (min if goal == "minimize" else max)(ran.scores)
    assert read_score_file(spec)["score"] == best == pytest.approx(scored_on_test(spec)["loss"], abs=1e-6)


@pytest.mark.parametrize("last", [Evaluated, Stored])
def test_a_stopped_trial_writes_its_adapter_if_it_is_asked_to_and_no_checkpoint(classifier, last):
    spec, records = classifier(LORA, "training.eval_steps=2", "training.eval_strategy=steps"), []

    def send(record):
        records.append(record)
        if isinstance(record, last):
            raise SystemExit

    with pytest.raises(SystemExit):
        jobs.train(spec, send, lambda: any(isinstance(each, Evaluated) for each in records))
    [evaluated] = [each for each in records if isinstance(each, Evaluated)]
    assert read_score_file(spec).get("score") == (evaluated.best if last is Stored else None)
    assert not any(folder.exists() for folder in spec.checkpoint_dirs)

"""What a job leaves when it is killed at start-up is cleared, and nothing else is."""

import shutil

import pytest

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.loader import load_config
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.sweep.leftovers import clear_leftovers
from tests.orchestrator.support import Play, configured

STAMP = "20260101-000000"


@pytest.mark.parametrize(
    ("name", "files", "is_cleared"),
    [
        (STAMP, {}, True),
        (f"{STAMP}-002", {"lock": "", "ledger.jsonl": "", "inputs/marker": "x", "driver.log": "x"}, True),
        (STAMP, {"ledger.jsonl": '{"half', "config.yaml.draft": "x"}, True),
        (STAMP, {"retrain.json": "{}", "trials/smoke-1/trial.log": "x"}, True),
        (STAMP, {"ledger.jsonl": "", "ledger.jsonl.draft": "x", "trials/001/model/weights": "x"}, True),
        (STAMP, {"trials/001/model/weights": "x"}, False),
        (STAMP, {"ledger.jsonl": "", "trials/001/model/weights": "x", "trials/001/trial.log": "x"}, False),
        (STAMP, {"ledger.jsonl": "", "notes.txt": "x"}, False),
        (STAMP, {"ledger.jsonl": "", "summary.json": "{}"}, False),
        (STAMP, {"ledger.jsonl": "damaged\n"}, False),
        ("mine", {}, False),
        ("20990101", {}, False),
    ],
)
def test_only_a_folder_with_nothing_but_the_files_of_a_start_is_cleared(tmp_path, name, files, is_cleared):
    (folder := tmp_path / "sweeps" / "x" / name).mkdir(parents=True)
    for inside, text in files.items():
        (folder / inside).parent.mkdir(parents=True, exist_ok=True)
        (folder / inside).write_text(text)
    before = sorted(folder.rglob("*"))
    clear_leftovers(configured(tmp_path, {}).config)
    assert not folder.exists() if is_cleared else sorted(folder.rglob("*")) == before


def test_a_live_jobs_folder_stays_and_a_copy_of_it_leaves_the_shared_storage_alone(tmp_path):
    (old := tmp_path / "old").mkdir()
    config = (loaded := configured(old, {}, storage=str(tmp_path / "shared"))).config
    begun, starting = Play(loaded).folder.path, SweepFolder.create(config.output_dir, "x")
    ArtifactStore(SweepFolder(starting.path), config.storage, 1, pytest.fail).open()
    in_storage, path = tmp_path / "shared" / starting.id, starting.path
    (locked := SweepFolder(path.with_name(STAMP))).path.mkdir()
    with locked.locked():
        clear_leftovers(config)
    assert sorted(path.parent.iterdir()) == [locked.path, begun, path]
    new = shutil.copytree(old, tmp_path / "new")
    clear_leftovers(load_config(new / "x.yaml").config)
    assert [each.name for each in (new / "sweeps" / "x").iterdir()] == [begun.name]
    assert (in_storage / "inputs" / "marker").exists()
    del starting  # Its lock goes with it, as it would with its process.
    clear_leftovers(config)
    assert list(path.parent.iterdir()) == [begun] and not in_storage.exists()


@pytest.mark.parametrize("is_bucket", [False, True])
def test_a_backup_from_before_the_first_trial_leaves_the_sweeps_weights_in_the_storage(
    tmp_path, monkeypatch, is_bucket
):
    from pyarrow.fs import LocalFileSystem

    shared = tmp_path / "shared"
    monkeypatch.setattr("trials.storage._open_bucket", lambda uri: (LocalFileSystem(), str(shared)))
    config = configured(tmp_path, {}, storage="s3://shared" if is_bucket else str(shared)).config
    (folder := SweepFolder(config.output_dir / "x" / STAMP)).path.mkdir(parents=True)
    (shared / folder.id / "inputs").mkdir(parents=True)
    ArtifactStore(folder, config.storage, 1, pytest.fail).open()
    for each in (folder.trial("001"), trial := shared / folder.id / "trials" / "001"):
        each.mkdir(parents=True)
    for name in ("model", "trial.log"):
        (trial / f"{name}{'.tar' * is_bucket}").touch()
    clear_leftovers(config)
    assert len(list(trial.iterdir())) == 2

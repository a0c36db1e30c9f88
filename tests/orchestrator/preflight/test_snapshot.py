"""Checks what a snapshot holds, and what its fingerprints let a resume notice."""

import os
import subprocess
from pathlib import Path

import pytest

from orchestrator.preflight import snapshot
from orchestrator.preflight.inputs import FINGERPRINT_FORMAT, Inputs
from orchestrator.retraining.retrain_runs import attempt_fingerprint
from orchestrator.sweep.resume import refuse_changes
from tests.orchestrator.support import Play, configured
from trials.errors import InputError
from trials.prediction.model_info import fingerprint


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def checked(folder, **config):
    loaded = configured(folder, {}, **{"task": "json:loads"} | config)
    inputs = Inputs(loaded, folder / "sweeps" / "inputs")
    inputs.check()
    return loaded, inputs


def copied(inputs, folder):
    return {Path(each).relative_to(folder).as_posix() for each in inputs.snapshot.manifest.copied}


def test_outputs_environments_and_hidden_files_are_left_out(tmp_path):
    others = ".secret.py .git/a.py env/pyvenv.cfg env/b.py sweeps/c.py old/1/ledger.jsonl old/1/d.py runs.db"
    write(tmp_path, dict.fromkeys(["lib/a.py", "rows.csv", *others.split()], ""))
    (tmp_path / "lib" / "loop").symlink_to(tmp_path)
    (tmp_path / "broken.py").symlink_to("nowhere")
    _, inputs = checked(tmp_path, mlflow={"tracking_uri": "sqlite:///runs.db"})
    assert copied(inputs, tmp_path) == {"lib/a.py", "rows.csv", "x.yaml"}


def test_a_subfolder_that_cannot_be_listed_is_passed_over(tmp_path, monkeypatch):
    def as_no_root(path):
        if Path(path).name == "lost+found":
            raise PermissionError(13, "Permission denied", str(path))
        return listdir(path)

    write(tmp_path, {"volume/rows.csv": "", "volume/lost+found/1": ""})
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", as_no_root)
    _, inputs = checked(tmp_path, data={"files": {"train": "volume"}})
    assert list(inputs.snapshot.manifest.hashes) == [str(tmp_path / "volume" / "rows.csv")]


def test_a_module_around_an_optimizer_is_copied_without_the_other_files(tmp_path):
    write(tmp_path, {"lib/a.py": "", "rows.csv": ""})
    taken = snapshot.Snapshot(tmp_path / "taken", [])
    taken.add_code(tmp_path, only_python=True)
    taken.take()
    assert taken.manifest.copied == [str(tmp_path / "lib" / "a.py")]


def test_the_smallest_files_are_copied_and_a_large_tree_does_not_crowd_out_the_code(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_NAMED_BYTES", 10)
    write(tmp_path, {"data/large": "x" * 8, "data/a": "xx", "data/b": "xx", "a.py": "", "p/q/r/s.py": ""})
    assert copied(checked(tmp_path, data={"files": {"train": "data"}})[1], tmp_path) >= {"data/a", "data/b"}
    assert "data/large" not in copied(checked(tmp_path, data={"files": {"train": "data"}})[1], tmp_path)
    write(tmp_path, {f"images/train/{kind}/{at}.png": "" for kind in range(9) for at in range(9)})
    write(tmp_path, {"p/a.py": "", "p/q/a.py": ""})
    taken = snapshot.Snapshot(tmp_path / "sweeps" / "taken", [tmp_path / "sweeps"])
    taken.add_code(tmp_path, only_python=False, max_entries=40)
    assert str(tmp_path / "p/q/r/s.py") in taken.modules() and len(taken.manifest.files) < 40


@pytest.mark.parametrize("named", ["data", "data/*/*.txt", ["data/a", "data/b"]], ids=str)
@pytest.mark.parametrize("change", ["data/a/1.txt", "data/b/new.txt"])
def test_a_resume_is_refused_after_a_change_in_a_nested_folder(tmp_path, named, change):
    write(tmp_path, {"data/a/1.txt": "1", "data/b/2.txt": "2"})
    loaded, inputs = checked(tmp_path, data={"files": {"train": named}})
    play = Play(loaded, inputs=inputs.fingerprints())
    play.state.fingerprint_format = FINGERPRINT_FORMAT
    write(tmp_path, {"mended.py": "", "data/a/.DS_Store": "", "data/a/cache-0123456789abcdef.arrow": ""})
    refuse_changes(loaded, play.folder, play.state, checked(tmp_path, data={"files": {"train": named}})[1])
    write(tmp_path, {change: "3"})
    with pytest.raises(InputError, match=rf"the data has changed: .*\n  {tmp_path}/data\S* differs"):
        refuse_changes(
            loaded, play.folder, play.state, checked(tmp_path, data={"files": {"train": named}})[1]
        )


def test_a_sweep_whose_fingerprint_left_out_subfolders_still_resumes(tmp_path):
    top = {"data/top.txt": "1", "data/cache-0123456789abcdef.arrow": "1"}
    write(tmp_path, top | {"data/a/1.txt": "1", "base/config.json": "{}"})
    config = {"data": {"files": {"train": "data", "test": None}}, "model": {"name": "./base"}}
    loaded, inputs = checked(tmp_path, **config)
    play = Play(loaded, inputs={"data files": f"{fingerprint(tmp_path / name for name in top)[:16]} None"})
    refuse_changes(loaded, play.folder, play.state, inputs)
    write(tmp_path, {"data/top.txt": "2"})
    with pytest.raises(InputError, match="the data has changed"):
        refuse_changes(loaded, play.folder, play.state, checked(tmp_path, **config)[1])


def test_the_codes_hash_and_git_commit_are_recorded(tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=Ada", "-c", "user.email=ada@example.com", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    def recorded(files=None):
        write(tmp_path, files or {})
        return checked(tmp_path)[1].fingerprints()

    code = recorded({"lib/a.py": "1"})["code"]
    git("init", "-q")
    assert recorded() == {"code": code}
    git("add", "lib")
    git("commit", "-qm", "First")
    first = recorded({"notes.txt": "untracked"})
    assert first == {"code": code, "git commit": git("rev-parse", "HEAD")}
    git("commit", "-qm", "Second", "--allow-empty")
    config, second = checked(tmp_path)[0].resolved(), recorded()
    assert first != second and attempt_fingerprint(config, first, 2) == attempt_fingerprint(config, second, 2)
    for edit in ({"lib/a.py": "2"}, {"lib/a.py": "1", "untracked.py": ""}):
        edited = recorded(edit)
        assert edited["code"] != code and edited["git commit"] == f"{second['git commit']} (dirty)"
        assert attempt_fingerprint(config, edited, 2) != attempt_fingerprint(config, second, 2)

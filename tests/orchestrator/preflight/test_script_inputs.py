import shutil
import sys
from pathlib import Path

import pytest

from orchestrator.preflight.inputs import Inputs
from orchestrator.sweep import resume
from tests.orchestrator.support import Play, configured
from trials.errors import InputError
from trials.snapshot import under
from trials.spec import TrialSpec
from trials.worker.frozen.mirror import Mirror


@pytest.fixture
def root(tmp_path):
    write(tmp_path, "configs/train.py", "configs/a.csv", "configs/b.csv", "data/rows.csv", "data/more/x.csv")
    return tmp_path


def write(root, *names, text=None):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text or f"raise SystemExit({name!r})")


def checked(root, parameters=None, task="train.py", **script):
    loaded = configured(root / "configs", parameters or {}, task=task, script=script)
    inputs = Inputs(loaded, root / "configs" / "sweeps" / "inputs")
    inputs.check()
    return loaded, inputs


def relative(paths, root):
    return {str(Path(each).relative_to(root)) for each in paths}


def test_values_that_name_files_are_inputs(root):
    write(root, "configs/2024/x", "configs/c.csv", "configs/d.txt", "configs/e.tsv", "base/config.json")
    args = {"files": ["a.csv"], "data": {"dir": "../data/more/"}, "year": 2024, "shards": "*.tsv"}
    swept = {"script.env.ROWS": ["b.csv", f"{root}/data/rows.csv", "gone.csv"]}
    _, inputs = checked(root, swept, args=args, env={"BASE": "../base"})
    assert relative(inputs.snapshot.manifest.inputs, root) == {
        *("configs/a.csv", "configs/b.csv", "configs/2024", "configs/*.tsv"),
        *("data/more", "data/rows.csv", "base"),
    }
    assert len(inputs.fingerprints()["base model"].split()) == 1
    _, inputs = checked(root, args=["d.txt", "--train", "a.csv", "--dev=b.csv", "+data.test=c.csv"])
    assert len(inputs.snapshot.manifest.inputs) == 4


def test_outputs_caches_secrets_and_folders_around_the_sweep_are_none(root):
    write(root, "configs/out/model.bin", "configs/hf/x", "configs/key.json", "configs/wandb/x")
    (root / "empty").mkdir()
    args = {"output_dir": "out", "cache_dir": "hf", "tmp_dir": "hf", "results": "sweeps", "sink": "/dev/null"}
    args |= {"report_to": "wandb", "log_file": "a.csv", "checkpoint_dir": f"{root}/empty"}
    args |= {
        f"text{n}": each for n, each in enumerate([".", "..", "/", "", "*", "~", "\n" * 5000, "**/*.csv"])
    }
    _, inputs = checked(root, args=args, env={"HF_HOME": "hf", "GOOGLE_APPLICATION_CREDENTIALS": "key.json"})
    assert inputs.snapshot.manifest.inputs == []
    assert "configs/out/model.bin" not in relative(inputs.snapshot.manifest.files, root)


def test_a_cache_inside_an_input_is_no_part_of_it(root):
    args = {"data_dir": "../data", "cache_dir": f"{root}/data/hf"}
    before = checked(root, args=args)[1].fingerprints()
    write(root, "data/hf/rows.arrow")
    assert checked(root, args=args)[1].fingerprints() == before


def test_the_snapshot_holds_the_script_and_what_it_imports_without_running_them(root, monkeypatch):
    code = "import sys, beside, torch\nsys.path.append('../src')\nfrom own_package import a\nraise SystemExit"
    write(root, ".scripts/.train.py", text=code)
    write(root, "src/own_package/a.py", text="def f():\n    import on_the_path\nraise SystemExit")
    write(
        root, ".scripts/beside.py", ".scripts/vocab.txt", "lib/on_the_path.py", "lib/notes.txt", "else/x.py"
    )
    monkeypatch.syspath_prepend(root / "lib")
    _, inputs = checked(root, task="../.scripts/.train.py")
    assert {each for each in relative(inputs.snapshot.manifest.copied, root) if "configs" not in each} == {
        *(".scripts/.train.py", ".scripts/beside.py", ".scripts/vocab.txt"),
        *("src/own_package/a.py", "lib/on_the_path.py"),
    }
    assert inputs.snapshot.whole_folders == [root / "configs", root / ".scripts"]
    write(root, ".scripts/.train.py", text=f"{code}(1)")
    assert (
        checked(root, task="../.scripts/.train.py")[1].fingerprints()["code"] != inputs.fingerprints()["code"]
    )


def test_a_trial_gets_the_mirrors_paths_where_they_are_absolute(root, monkeypatch):
    rows, more = f"{root}/data/rows.csv", f"{root}/data/../data/more/"
    loaded, inputs = checked(
        root, args=["a.csv", "--rows", rows, f"--more={more}", f"out={root}/new"], env={"ROWS": rows, "N": 1}
    )
    shutil.rmtree(root / "data")
    for name in ("path", "path_hooks"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "path_importer_cache", {})
    mirror = Mirror(root / "node", inputs.snapshot.directory)
    spec = mirror.enter(
        TrialSpec("train.py", loaded.settings({}), None, "m", "maximize", "", f"{root}/configs")
    )
    data = under(mirror.root, root / "data")
    assert spec.settings["script"] == {
        "args": {},
        "env": {"ROWS": f"{data}/rows.csv", "N": 1},
        "argv": ["a.csv", "--rows", f"{data}/rows.csv", f"--more={data}/more/", f"out={root}/new"],
    }
    assert (data / "more" / "x.csv").is_file()


def test_a_resume_takes_another_token_but_not_other_data(root):
    def resumed(token="second", **more):
        loaded, inputs = checked(root, args={"b": "b.csv", "a": "../data", **more}, env={"HF_TOKEN": token})
        resume.refuse_changes(loaded, play.folder, play.state, inputs)

    loaded, inputs = checked(root, args={"a": "../data", "b": "b.csv"}, env={"HF_TOKEN": "first"})
    play = Play(loaded, inputs=inputs.fingerprints())
    play.state.fingerprint_format = 2
    resumed()
    with pytest.raises(InputError, match=r"script\.args\.pad_token: was not set, is now x"):
        resumed(pad_token="x")
    write(root, "data/more/x.csv", text="edited")
    with pytest.raises(InputError, match=f"{root}/data differs"):
        resumed()
    shutil.rmtree(root / "data")
    (root / "configs" / "b.csv").unlink()
    with pytest.raises(InputError, match="the data has changed"):
        resumed()

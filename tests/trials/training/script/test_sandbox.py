"""Runs scripts' writes in a sandbox, over a real mirror and without one."""

import builtins
import contextlib
import glob
import json
import multiprocessing.util
import os
import random
import runpy
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from orchestrator.preflight import snapshot
from tests.trials.tasks.support import save_model
from trials.errors import InputError
from trials.snapshot import under
from trials.spec import OUTPUT, Settings, TrialSpec
from trials.training.script.isolation.outputs import hard_coded_outputs, names_an_output
from trials.training.script.isolation.sandbox import Barred, Sandbox
from trials.worker.frozen.mirror import Mirror

SEEDS = 4
FILES = {
    "up.txt": "up",
    "project/train.py": "",
    "project/model.pt": "stale",
    "project/log.txt": "old\n",
    "project/out/metrics.json": "stale",
    "project/out/checkpoint-5/optimizer.pt": "stale",
    "project/data/a/rows.csv": "a",
    "project/data/b/rows.csv": "b",
    "project/src/paths.py": "from pathlib import Path\nROOT = Path(__file__).resolve().parents[1]",
    "elsewhere/run/metrics.json": "stale",
}


def contents(folder):
    walked = (Path(outer, name) for outer, inner, names in os.walk(folder) for name in (*inner, *names))
    return {str(each.relative_to(folder)): each.is_dir() or each.read_bytes() for each in walked}


class Project:
    def __init__(self, root, has_mirror):
        self.root, self.home, self.has_mirror = root, root / "home", has_mirror
        self.folder, self.notices = self.home / "project", []
        self.write(FILES)

    def write(self, files):
        for name, text in files.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(text)

    def spec(self):
        folder = self.folder
        if self.has_mirror:
            taken = snapshot.Snapshot(self.root / "snapshot", [])
            taken.add_code(folder, only_python=False)
            taken.take()
            folder = under(Mirror(self.root / f"sweep-{'a' * 16}", taken.directory).root, folder)
        return TrialSpec(
            "train.py", Settings({}), None, "loss", "minimize", str(self.root / "trial"), str(folder)
        )

    @contextlib.contextmanager
    def sandbox(self, keeps_outputs=False):
        """Also checks that the user's files and the mirror stay as they were."""
        spec = self.spec()
        before = contents(self.home), contents(spec.code_folder)
        with Sandbox(spec, self.notices.append, keeps_outputs) as sandbox:
            yield sandbox
        assert (contents(self.home), contents(spec.code_folder)) == before
        assert not sandbox.folder.exists()


@pytest.fixture(params=["copied", "linked", "no mirror"])
def any_project(request, tmp_path, monkeypatch):
    if request.param == "linked":
        monkeypatch.setattr(snapshot, "MAX_UNNAMED_BYTES", 0)
    return Project(tmp_path, has_mirror=request.param != "no mirror")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, has_mirror=False)


def test_reads_find_what_a_plain_run_finds(any_project):
    (any_project.folder / "latest").symlink_to("data/b")

    def seen():
        walked = sorted((outer, sorted(names)) for outer, _, names in os.walk(".") if "__" not in outer)
        read = [
            Path(each).read_text() for each in ("../up.txt", "data/a/../b/rows.csv", "latest/../a/rows.csv")
        ]
        return read, walked, sorted(Path("data").rglob("*.csv")), Path("latest").resolve().name

    with contextlib.chdir(any_project.folder):
        plain = seen()
    with any_project.sandbox():
        assert seen() == plain


def test_what_a_script_writes_beside_its_modules_is_private(any_project):
    script = """
import os, sys
from pathlib import Path
sys.path.insert(0, os.path.dirname(__file__))
from src.paths import ROOT
del sys.path[0]
for folder in (ROOT, Path(__file__).resolve().parent):
    with open(folder / "log.txt", "a") as log:
        log.write("new\\n")
Path("out/metrics.json").resolve().write_text("fresh")
os.chdir("data/a")
Path("../../made.txt").write_text("made")
"""
    any_project.write({"project/train.py": script})
    with any_project.sandbox(keeps_outputs=True) as sandbox:
        runpy.run_path(str(sandbox.script))
    kept = {"log.txt": b"old\nnew\nnew\n", "out": True, "out/metrics.json": b"fresh", "made.txt": b"made"}
    assert contents(any_project.root / "trial" / OUTPUT) == kept
    assert "src.paths" not in sys.modules


def random_change(draw, prefix):
    names = [
        "out",
        "out/metrics.json",
        "out/new",
        "out/new/x",
        "data",
        "data/a",
        "data/a/rows.csv",
        "log.txt",
        "x",
    ]
    first, second = (f"{prefix}{each}" for each in draw.sample(names, 2))
    text = str(draw.random())

    def write(mode):
        with open(first, mode) as file:  # noqa: PTH123
            file.write(text)

    return draw.choice(
        [
            *(lambda mode=mode: write(mode) for mode in ("w", "a", "r+", "x")),
            lambda: Path(first).mkdir(parents=True, exist_ok=True),
            lambda: Path(first).is_dir() or Path(first).unlink(),
            lambda: Path(first).rmdir(),
            lambda: Path(first).touch(),
            lambda: os.truncate(first, 1),
            lambda: Path(first).replace(second),
            lambda: shutil.rmtree(first),
            lambda: shutil.copy2(first, second),
            lambda: second.startswith(first) or shutil.copytree(first, second),
            lambda: second.startswith(first) or shutil.move(first, second),
        ]
    )


@pytest.mark.parametrize(
    ("any_project", "is_absolute"), [("linked", False), ("no mirror", True)], indirect=["any_project"]
)
def test_any_changes_end_as_in_a_plain_run(any_project, tmp_path, is_absolute):
    def outcome(seed, prefix):
        draw, failures = random.Random(seed), []
        for step in range(12):
            try:
                random_change(draw, prefix)()
            except OSError:
                failures.append(step)
        return failures, contents(prefix or ".")

    for seed in range(SEEDS):
        with contextlib.chdir(shutil.copytree(any_project.folder, tmp_path / "plain" / str(seed))):
            plain = outcome(seed, "")
        with any_project.sandbox() as sandbox:
            prefix = f"{any_project.folder}/" if is_absolute else ""
            sandbox.own_path(prefix)
            assert outcome(seed, prefix) == plain, seed


@pytest.mark.parametrize("place", ["relative", "claimed", "unclaimed"])
def test_libraries_save_privately_over_a_plain_runs_files_and_load_what_they_saved(project, place):
    import numpy as np
    import pandas as pd
    import pyarrow.csv
    import pyarrow.parquet
    import tokenizers
    from safetensors.torch import save_file
    from transformers import AutoModel, AutoTokenizer

    source = save_model("bert", project.root / "base")
    model, tokenizer = AutoModel.from_pretrained(source), AutoTokenizer.from_pretrained(source)

    def save(folder, value):
        torch.nn.init.constant_(model.pooler.dense.bias, value)
        tokenizer.add_tokens([f"token{value}"])
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        torch.save(value, f"{folder}/value.pt")
        save_file({"value": torch.tensor(value)}, f"{folder}/value.safetensors")
        torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(f"{folder}/traced.pt")
        tokenizers.models.BPE({"a": value}, []).save(folder, "own")
        np.save(f"{folder}/value.npy", value)
        pd.DataFrame({"value": [value]}).to_csv(f"{folder}/value.csv")
        if place == "relative":
            pyarrow.parquet.write_table(pyarrow.table({"value": [value]}), f"{folder}/value.parquet")
            pd.DataFrame({"value": [value]}).to_parquet(f"{folder}/frame.parquet")
            pd.DataFrame({"value": [value]}).to_feather(f"{folder}/frame.feather")
            pyarrow.csv.write_csv(pyarrow.table({"value": [value]}), f"{folder}/table.csv")
            with contextlib.closing(sqlite3.connect(f"{folder}/values.db")) as database:
                database.execute(f"create table value{value} (x)")

    folder = str(project.folder / "out")
    save(folder, 1)
    with project.sandbox() as sandbox:
        folder = "out" if place == "relative" else folder
        if place == "claimed":
            sandbox.claim(folder)
        save(folder, 2)
        assert AutoModel.from_pretrained(folder).pooler.dense.bias[0] == 2
        assert AutoTokenizer.from_pretrained(folder).tokenize("token2") == ["token2"]
        assert torch.load(f"{folder}/value.pt", mmap=True) == np.load(f"{folder}/value.npy") == 2
        assert json.loads(Path(folder, "own-vocab.json").read_text()) == {"a": 2}
        assert pd.read_csv(f"{folder}/value.csv").value[0] == 2
        from safetensors.torch import load_file

        assert load_file(f"{folder}/value.safetensors")["value"] == 2


def test_a_claimed_folder_is_the_output_dir_less_an_earlier_runs_checkpoints(any_project):
    any_project.write({"project/out/checkpoint-7/model.pt": "base"})
    with any_project.sandbox() as sandbox:
        base = sandbox.own_value("model_name", "out/checkpoint-7")
        sandbox.claim("out")
        assert contents(base) == {"model.pt": b"base"}
        shutil.rmtree(base)
        (sandbox.output_dir / "metrics.json").write_text("fresh")
        assert contents("out") == {"metrics.json": b"fresh"}


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_earlier_runs_folder_passes_for_empty(any_project, is_absolute):
    with any_project.sandbox() as sandbox:
        sandbox.claim(any_project.folder / "out" if is_absolute else "out")
        assert os.listdir(sandbox.output_dir) == []  # noqa: PTH208
        assert (sandbox.output_dir / "metrics.json").read_text() == "stale"
        (sandbox.output_dir / "metrics.json").write_text("fresh")
        assert os.listdir(sandbox.output_dir) == ["metrics.json"]  # noqa: PTH208


def test_absolute_outputs_are_redirected_and_other_absolute_writes_go_through(any_project, tmp_path):
    run, new = any_project.home / "elsewhere/run", any_project.home / "elsewhere/not/yet"
    any_project.write({"project/train.py": f"OUT_DIR = '{run}'"})
    with any_project.sandbox(keeps_outputs=True) as sandbox:
        shutil.rmtree(run)  # A script may do so before it makes its TrainingArguments.
        assert not run.exists()
        assert sandbox.own_value("data_dir", str(new)) == str(new)
        Path(sandbox.own_value("save_dir", str(new))).mkdir()
        torch.save(1, new / "draft.pt")
        (new / "draft.pt").replace(any_project.folder / "model.pt")
        assert torch.load(any_project.folder / "model.pt") == 1
        (tmp_path / "watched.log").write_text("step 1")
        os.chdir(any_project.home)
        Path("up.txt").write_text("changed")
    assert (tmp_path / "watched.log").read_text() == "step 1"
    kept = any_project.root / "trial" / OUTPUT
    assert torch.load(kept / "model.pt") == 1
    assert under(kept, any_project.home / "up.txt").read_text() == "changed"


def test_an_earlier_runs_folder_is_safe_before_anything_names_it_as_an_output(project, tmp_path):
    run, out, scratch = project.home / "elsewhere/run", project.folder / "out", tmp_path / "scratch"
    with project.sandbox():
        shutil.rmtree(run)
        assert not run.exists()
        out.mkdir(exist_ok=True)
        (out / "metrics.json").write_text("fresh")
        Path(os.environ["PWD"], "log.txt").write_text("fresh")
        assert Path("log.txt").read_text() == Path("out/metrics.json").read_text() == "fresh"
        scratch.mkdir()
        shutil.rmtree(scratch)
    assert not scratch.exists()


def test_a_command_does_not_clear_or_fill_a_folder_of_the_users(any_project):
    with any_project.sandbox():
        subprocess.run("rm -r out/* && cp log.txt data/a/", shell=True, check=True)
        assert (contents("out"), contents("data/a")) == ({}, {"rows.csv": b"a", "log.txt": b"old\n"})


def test_libraries_inside_an_output_can_still_be_imported(project):
    with project.sandbox() as sandbox:
        sandbox.claim(Path(pytest.__file__).parents[2])
        source = Path(pytest.__file__).read_bytes()  # transformers reads its modules before it imports them.
        assert pytest.__loader__.get_data(pytest.__file__) == source


def test_what_cannot_be_redirected_safely_is_refused(project):
    project.write({"elsewhere/run/rows.parquet": "stale"})
    run, unpatched = project.home / "elsewhere/run", builtins.open
    with project.sandbox() as sandbox:
        sandbox.claim(run)
        (run / "metrics.json").write_text("fresh")
        for use in (
            lambda: (run / "rows.parquet").write_text("fresh"),
            lambda: unpatched(run / "metrics.json"),
            lambda: unpatched(run / "other.json", "w"),
        ):
            with pytest.raises(InputError, match=f"uses {run}/.* by a relative path"):
                use()


def test_jobs_at_once_do_not_share_files_and_later_jobs_reuse_their_paths(tmp_path):
    spec = Project(tmp_path, has_mirror=True).spec()
    with Sandbox(spec, print, False) as first:
        Path("made.txt").touch()
        with Sandbox(spec, print, False) as second:
            assert not Path("made.txt").exists()
    with Sandbox(spec, print, False) as third:
        assert not Path("made.txt").exists()
        beside = Path(third.own_value("train_file", f"{spec.code_folder}/data/a/rows.csv"))
    assert first.folder == third.folder == beside.parents[2] != second.folder


def test_a_sealed_script_is_stopped_before_it_reaches_outside(project, tmp_path):
    mark = tmp_path / "mark"
    multiprocessing.util.get_temp_dir()  # The job inherits this folder.
    with socket.create_server(("127.0.0.1", 0)) as server, project.sandbox() as sandbox:
        effects = [
            mark.touch,
            mark.mkdir,
            (project.home / "up.txt").unlink,
            lambda: subprocess.run(["touch", mark], check=True),
            lambda: socket.create_connection(server.getsockname()),
        ]
        with sandbox.sealed():
            for effect in effects:
                with pytest.raises(Barred):
                    effect()
            torch.save(1, project.folder / "model.pt")
            with tempfile.TemporaryDirectory() as temporary:
                for folder in (temporary, "out"):
                    Path(folder, "metrics.json").write_text("fresh")
            assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
        assert not mark.exists()
        mark.touch()


def test_the_device_and_the_trackers_stay_as_the_sweep_set_them(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    before = dict(os.environ), Path.cwd(), builtins.open, os.stat, torch.save, list(sys.meta_path)
    with project.sandbox() as sandbox:
        sandbox.claim(project.home / "elsewhere")
        os.environ.update(CUDA_VISIBLE_DEVICES="0", WANDB_MODE="online", OWN="1")
        del os.environ["CUDA_VISIBLE_DEVICES"]
        with mock.patch.dict(os.environ, clear=True):
            assert "OWN" not in os.environ
        seen = subprocess.check_output("echo $CUDA_VISIBLE_DEVICES $WANDB_MODE $OWN", shell=True, text=True)
    assert seen.split() == ["3", "disabled", "1"]
    assert [each.split()[2:5:2] for each in project.notices] == [
        ["CUDA_VISIBLE_DEVICES", "ignored,"],
        ["WANDB_MODE", "ignored,"],
    ]
    assert (dict(os.environ), Path.cwd(), builtins.open, os.stat, torch.save, sys.meta_path) == before


def test_nothing_is_pushed_to_the_hub(project):
    import datasets
    from transformers import AutoModel, AutoTokenizer

    source = save_model("bert", project.root / "base")
    with project.sandbox() as sandbox, sandbox.sealed():  # So a request would be seen, and never sent.
        from huggingface_hub import HfApi, ModelCard, create_repo
        from huggingface_hub.hf_api import upload_file

        model = AutoModel.from_pretrained(source)
        for each in (model, model.config, AutoTokenizer.from_pretrained(source), ModelCard("# Card")):
            each.push_to_hub("me/model")
        datasets.Dataset.from_dict({"x": [1]}).push_to_hub("me/rows")
        model.save_pretrained("saved", push_to_hub=True)
        repository = create_repo("me/model", exist_ok=True).repo_id
        upload_file(path_or_fileobj="log.txt", path_in_repo="log.txt", repo_id=repository)
        HfApi().upload_folder(folder_path="saved", repo_id=repository, run_as_future=True).result()
        assert Path("saved/model.safetensors").is_file()
    assert project.notices == ["the script's push to the Hub is skipped, as in every trial"]


@pytest.mark.slow
def test_a_scripts_mlflow_calls_record_nothing_and_its_model_still_loads(project, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    with project.sandbox() as sandbox:
        import mlflow.pyfunc
        from mlflow import MlflowClient, log_metric

        class Doubler(mlflow.pyfunc.PythonModel):
            def predict(self, model_input: list[int]):
                return [2 * each for each in model_input]

        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/own.db")
        with sandbox.sealed():  # So opening the store would be seen.
            experiment = mlflow.set_experiment("own")
            mlflow.autolog()
            mlflow.pytorch.autolog()
            with mlflow.start_run(experiment_id=experiment.experiment_id) as run:
                log_metric("loss", 1.0)
                mlflow.log_params({"run": json.dumps(mlflow.active_run().info.run_id)})
                mlflow.log_artifact("log.txt")
                logged = mlflow.pytorch.log_model(torch.nn.Linear(1, 1), name="model")
                version = mlflow.register_model(f"runs:/{run.info.run_id}/model", "own").version
                MlflowClient.set_registered_model_alias(None, "own", "best", int(version))
                assert mlflow.get_run(run.info.run_id).data.metrics["loss"] == logged.model_uri
            mlflow.end_run()
            assert mlflow.active_run() is None
        mlflow.pyfunc.save_model("saved", python_model=Doubler(), pip_requirements=[])
        assert mlflow.pyfunc.load_model("saved").predict([2]) == [4]
    assert not (tmp_path / "own.db").exists()
    assert len(project.notices) == 1 and "MLflow logging is skipped" in project.notices[0]


def test_a_variable_that_the_script_sets_too_late_gets_a_notice(project):
    project.write({"project/train.py": "import os\nos.environ.setdefault('HF_ASSETS_CACHE', 'assets')"})
    with project.sandbox() as sandbox:
        runpy.run_path(str(sandbox.script))
    assert len(project.notices) == 1 and "Set script.env.HF_ASSETS_CACHE" in project.notices[0]


def test_a_folder_stays_one_link_until_it_is_walked_or_written(any_project):
    with any_project.sandbox():
        assert Path("../project/data/a/rows.csv").read_text() == "a"
        assert glob.glob("*.txt") == list(map(str, Path().glob("*.txt"))) == ["log.txt"]  # noqa: PTH207
        assert len(list(Path("data").rglob("*.csv"))) == 2
        assert Path("data").is_symlink()


def test_datasets_reads_and_caches_as_in_a_plain_run(any_project, tmp_path):
    import datasets

    run = any_project.home / "elsewhere/run"
    with any_project.sandbox(keeps_outputs=True) as sandbox:
        sandbox.claim(run)
        rows = datasets.load_dataset("text", data_files="**/rows.csv", cache_dir=tmp_path / "cache")["train"]
        rows.save_to_disk(f"{run}/rows")
        doubled = datasets.load_from_disk(f"{run}/rows").map(lambda row: {"text": row["text"] * 2})
        assert list(doubled["text"]) == ["aa", "bb"]
    kept = (tmp_path / "trial" / OUTPUT).rglob("*.arrow")
    assert [each.name for each in kept] == ["data-00000-of-00001.arrow"]


@pytest.mark.parametrize(
    "name",
    [
        "output_dir",
        "OUT_DIR",
        "save-path",
        "logging_dir",
        "out",
        "outdir",
        "training.outputDir",
        "model_output_path",
    ],
)
def test_names_of_outputs(name):
    assert names_an_output(name)


@pytest.mark.parametrize(
    "name",
    [
        "dropout",
        "held_out",
        "output_dim",
        "save_steps",
        "data_dir",
        "cache_dir",
        "model_name_or_path",
        "log_file",
    ],
)
def test_names_of_other_values(name):
    assert not names_an_output(name)


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("OUT = Path('/runs/a')", {"/runs/a"}),
        ("X = '/runs/a'\nTrainingArguments(output_dir=X)", {"/runs/a"}),
        ("Seq2SeqTrainingArguments('~/runs', seed=1)", {"~/runs"}),
        ("parser.add_argument('-o', '--save-dir', default='/runs/a', help='/not/this')", {"/runs/a"}),
        ("folder = os.environ.get('OUT_DIR', '/runs/a')", {"/runs/a"}),
        ("output_dir: str = f'/runs/lr-{rate}'", {"/runs"}),
        ("out = os.path.join(base, '/a')\nsave_path = base + '/model.pt'\nDATA = '/data'", set()),
        ("def broken(", set()),
    ],
)
def test_outputs_that_are_hard_coded(source, found):
    assert hard_coded_outputs(source.encode()) == found

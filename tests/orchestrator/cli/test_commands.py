import json
from pathlib import Path

import pytest

from tests.orchestrator.cli.one_process import run_all
from tests.support import command

REPOSITORY = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("commands")


@pytest.fixture(scope="module")
def ran(folder, tmp_path_factory):
    """Runs the commands in one process. Those that may import the least come first."""
    configs = {
        "no_data": "task: seq2seq\ndata: {files: '${NOT_SET}'}\ntraining: {seed: 1}\n",
        "x": "task: script:build\nparameters:\n  training.learnig_rate: [1e-3]\n",
        "no_registry": "task: seq2seq\nmlflow:\n  tracking_uri: sqlite:///sweeps/mlflow.db\n",
    }
    for name, text in configs.items():
        (folder / f"{name}.yaml").write_text(text)
    commands = {
        "status": [str(folder / "no_data.yaml")],
        "rollback": [str(folder / "no_registry.yaml")],
        "sweep": [str(folder / "x.yaml"), "--json"],
        "validate": [str(REPOSITORY / "configs" / "quickstart.yaml")],
        "schema": [],
    }
    found = run_all(([name, *each] for name, each in commands.items()), tmp_path_factory.mktemp("results"))
    return dict(zip(commands, found, strict=True))


def test_help_imports_nothing_heavy():
    result = command("--help", python=("-X", "importtime"))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "sweep" in result.stdout and "typer" in imported
    assert not imported & {"torch", "transformers", "ray", "mlflow", "pydantic", "numpy"}


def test_status_needs_neither_the_data_nor_torch(ran):
    assert ran["status"].status == 2 and "there is no sweep in" in ran["status"].err
    assert not set(ran["status"].imported) & {"torch", "ray", "mlflow"}


def test_an_error_that_blames_a_key_after_loading_gets_the_file_and_line(ran, folder):
    problem = f"there is no registry at {folder}/sweeps/mlflow.db. Run `retrain` first"
    assert ran["rollback"].status == 2
    assert ran["rollback"].err == f"{folder}/no_registry.yaml:3: mlflow.tracking_uri: {problem}\n"


def test_a_bad_config_exits_2_with_its_line_before_ray_is_even_imported(ran, folder):
    result = ran["sweep"]
    assert (result.status, result.out) == (2, "")
    problem = "parameters.training.learnig_rate: no such setting. Did you mean learning_rate?"
    assert f"x.yaml:3: {problem}" in result.err
    assert "ray" not in result.imported and "Traceback" not in result.err
    assert {each.suffix for each in folder.iterdir()} == {".yaml"}


def test_validate_reads_the_data_and_starts_nothing(ran):
    assert ran["validate"].status == 0
    assert "Rows: 1,500 train, 300 validation, 300 test. Labels: 6" in ran["validate"].out
    assert not set(ran["validate"].imported) & {"ray.tune", "mlflow"}


def test_the_schema_is_json(ran):
    assert "parameters" in json.loads(ran["schema"].out)["properties"]

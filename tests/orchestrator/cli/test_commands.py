import json

from tests.end_to_end.support import REPOSITORY
from tests.support import command


def imported(result):
    return {
        line.rpartition("|")[2].strip()
        for line in result.stderr.splitlines()
        if line.startswith("import time")
    }


def test_help_imports_nothing_heavy():
    result = command("--help", python=("-X", "importtime"))
    assert result.returncode == 0 and "sweep" in result.stdout
    assert not imported(result) & {"torch", "transformers", "ray", "mlflow", "pydantic", "numpy"}


def test_a_bad_config_exits_2_with_its_line_before_ray_is_even_imported(tmp_path):
    config = tmp_path / "x.yaml"
    config.write_text("task: script:build\nparameters:\n  training.learnig_rate: [1e-3]\n")
    result = command("sweep", config, "--json", python=("-X", "importtime"))
    assert (result.returncode, result.stdout) == (2, "")
    assert (
        "x.yaml:3: parameters.training.learnig_rate: no such setting. Did you mean learning_rate?"
        in result.stderr
    )
    assert "ray" not in imported(result) and "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == [config]


def test_validate_reads_the_data_and_starts_nothing():
    result = command("validate", REPOSITORY / "configs" / "quickstart.yaml", python=("-X", "importtime"))
    assert result.returncode == 0
    assert "Rows: 1,500 train, 300 validation, 300 test. Labels: 6" in result.stdout
    assert not imported(result) & {"ray.tune", "mlflow"}


def test_status_needs_neither_the_data_nor_torch(tmp_path):
    config = tmp_path / "x.yaml"
    config.write_text("task: seq2seq\ndata: {files: '${NOT_SET}'}\ntraining: {seed: 1}\n")
    result = command("status", config, python=("-X", "importtime"))
    assert result.returncode == 2 and "there is no sweep in" in result.stderr
    assert not imported(result) & {"torch", "ray", "mlflow"}


def test_the_schema_is_json():
    assert "parameters" in json.loads(command("schema").stdout)["properties"]

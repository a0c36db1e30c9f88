"""A user's `trials.py` or `trials/` is never taken for this project's package."""

import os
import subprocess
import sys

import pytest

from orchestrator.own_packages import ROOT
from orchestrator.preflight.name_clashes import refuse_name_clashes
from tests.orchestrator.support import configured
from trials.errors import InputError, SettingError
from trials.importing import import_object

TRAP = "raise SystemExit('the look-alike was run')\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": f".{os.pathsep}{ROOT}"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["trials.py", "trials/__init__.py"])
def test_a_command_runs_beside_a_look_alike(tmp_path, name):
    write(tmp_path, {name: TRAP})
    ended = python(tmp_path, "-m", "orchestrator", "--help")
    assert (ended.returncode, ended.stderr) == (0, "")


def test_the_python_api_runs_beside_one_and_names_one_that_is_imported(tmp_path):
    write(tmp_path, {"trials.py": "print('mine')"})
    program = (
        "import sys, orchestrator; path = list(sys.path); orchestrator.run_sweep; assert sys.path == path"
    )
    ended = python(tmp_path, "-c", program)
    assert (ended.returncode, ended.stdout) == (0, "")
    ended = python(tmp_path, "-c", f"import trials; {program}")
    assert f"ImportError: {tmp_path}/trials.py is imported as `trials`" in ended.stderr


@pytest.mark.parametrize("task", ["code/train.py", "code.train:build"])
@pytest.mark.parametrize(
    ("line", "file", "is_refused"),
    [
        ("import trials", "code/trials.py", True),
        ("from trials import rows", "trials.py", True),
        ("from trials.rows import load", "code/trials/rows.py", True),
        ("import orchestrator as o", "code/orchestrator.py", True),
        ("import json", "code/trials.py", False),
        ("from trials.batching import AdaptiveBatching", "code/trials.py", False),
        ("import trials", "code/trials/rows.csv", False),
    ],
)
def test_code_that_imports_a_look_alike_is_refused(tmp_path, task, line, file, is_refused):
    unrelated = {"code/plot.py": "import trials"}
    write(tmp_path, {"code/train.py": "import helper", "code/helper.py": line, file: TRAP} | unrelated)
    loaded = configured(tmp_path, {}, task=task)
    if is_refused:
        with pytest.raises(SettingError, match=r"helper\.py imports .*(trials|orchestrator).* Rename it"):
            refuse_name_clashes(loaded)
    else:
        refuse_name_clashes(loaded)


@pytest.mark.parametrize("name", ["trials", "orchestrator"])
def test_a_function_in_a_look_alike_is_refused(tmp_path, name):
    write(tmp_path, {f"{name}.py": TRAP})
    with pytest.raises(InputError, match=f"Rename {tmp_path}/{name}.py"):
        import_object(f"{name}:build", str(tmp_path))


def test_a_look_alike_in_a_submitted_jobs_folder_is_refused(tmp_path, monkeypatch):
    write(job := tmp_path / "working_dir_files" / "_ray_pkg_1", {"trials.py": TRAP})
    monkeypatch.setenv("PYTHONPATH", str(job))
    with pytest.raises(SettingError, match=r"would import its trials\.py"):
        refuse_name_clashes(configured(job, {}))

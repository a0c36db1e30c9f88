"""Runs the whole self-test: with all libraries, and with those of training alone."""

import contextlib
import platform
import sys
import sysconfig
import tempfile
import venv
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.end_to_end.support import LEAN_RAY, REPOSITORY, wait_for

COMMAND = ["-m", "orchestrator", "selftest"]
SKIPPED_ON_A_CPU = {
    "recovery, classifier, fp16",
    "recovery, language model, fp16",
    "NCCL",
    "CUDA context",
    "sweep, ours, shared",
    "sweep, stock, shared",
}


@pytest.fixture
def outside():
    """Yields an empty folder whose path is short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_it_passes_on_the_cpu_and_leaves_nothing(project, outside):
    places = dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(outside))
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{outside}/users.db"}
    run = project.start_program(
        [sys.executable, *COMMAND, "--json"], cold=True, **places, **store, **LEAN_RAY
    )
    report = run.ends_with(0).summary
    assert (report["format"], report["passed"]) == (1, True)
    rows = {row["check"]: row for row in report["rows"]}
    assert {(row["machine"], row["device"]) for row in rows.values()} == {(platform.node(), "CPU")}
    unpassed = {name for name, row in rows.items() if row["status"] not in ("passed", "measured")}
    assert unpassed == {name for name, row in rows.items() if row["status"] == "skipped"} == SKIPPED_ON_A_CPU
    for name in {name for name in rows if name.startswith("recovery")} - unpassed:
        figures = rows[name]["figures"]
        assert 0 < figures["late_oom_count"] < figures["oom_count"]
        assert 0 < figures["settled_batch_size"] < figures["batch_size"]
    stock, ours = rows["sweep, stock"]["figures"], rows["sweep, ours"]["figures"]
    assert len(stock["accuracies"]) == len(ours["losses"]) == ours["trials"]
    assert ours["speed"] == stock["seconds"] / ours["seconds"]
    assert list(outside.iterdir()) == []
    assert {each.suffix or each.name for each in project.root.iterdir()} == {"head", "signs", ".out", ".err"}
    assert wait_for(lambda: not project.processes(), "its processes to end")


def python_with_only(names, folder):
    """Makes an environment of links to these distributions and to what they require."""
    venv.create(folder, symlinks=True)
    packages, seen = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)})), set()
    waiting = [Requirement(name) for name in names]
    while waiting:
        if (wanted := waiting.pop()) in seen:
            continue
        seen.add(wanted)
        with contextlib.suppress(PackageNotFoundError):
            found = distribution(wanted.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                with contextlib.suppress(FileExistsError):
                    (packages / top).symlink_to(found.locate_file(top))
            extras = [{"extra": extra} for extra in ("", *wanted.extras)]
            required = map(Requirement, found.requires or ())
            waiting += [
                each for each in required if not each.marker or any(map(each.marker.evaluate, extras))
            ]
    return folder / "bin" / "python"


def test_it_needs_only_torch_transformers_and_accelerate(project):
    python = python_with_only(["torch", "transformers", "accelerate"], project.root / "venv")
    run = project.start_program([python, *COMMAND], cold=True, PYTHONPATH=str(REPOSITORY)).ends_with(0)
    header, *lines, _, total = run.out.splitlines()
    assert header.split() == ["machine", "device", "check", "result", "detail"]
    assert total.startswith("7 passed, 8 skipped, 5 measured")
    sweeps = [line for line in lines if "sweep, " in line]
    assert len(sweeps) == 4
    assert all(line.endswith("skipped   not installed: ray, mlflow, datasets, optuna") for line in sweeps)


def test_a_failure_exits_1_says_what_to_do_and_stops_nothing_else(project):
    (project.folder / "torch.py").write_text("raise OSError('libcudart.so: cannot open')")
    broken = f"{project.folder}:{REPOSITORY}"
    run = project.start_program([sys.executable, *COMMAND], cold=True, PYTHONPATH=broken).ends_with(1)
    assert "libcudart.so: cannot open" in run.out and "Install torch, transformers and accelerate" in run.out
    assert "sweep" in run.out and "Traceback" not in run.err

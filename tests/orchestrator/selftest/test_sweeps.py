"""Sizes and judges the timed sweeps, whose commands are scripted here."""

import json
import math
import os
import sys
from types import SimpleNamespace

import pytest

from orchestrator.selftest import sweeps
from orchestrator.selftest.output import as_data, table_lines
from trials.selftest.results import Result, Row
from trials.selftest.suite import DRIVER, SEED, SHORT_STEPS

ON_A_GPU = [
    Row(DRIVER, "a", "T4", 1, Result("passed", "", figures={"free_bytes": 16e9})),
    Row(SHORT_STEPS, "a", "T4", 1, Result("measured", "", figures={"stock_ms": 40})),
]


@pytest.fixture
def timed(tmp_path, monkeypatch):
    def timed(
        rows=ON_A_GPU, deadline=math.inf, outcome="completed", stock_problem="", shared_loss=0.5, trial_log=""
    ):
        configs, written = [], []

        def run(command, environment, out, log):
            configs.append(config := json.loads((tmp_path / "sweep.json").read_text()))
            score = shared_loss if config["resources"]["gpus"] == "auto" else 0.5
            trial = {"trial_id": "001", "outcome": outcome, "reason": "no memory", "score": score}
            is_ours = "sweep" in command
            out.write_text(json.dumps({"trials": [trial], "device_seconds": 9} if is_ours else [trial]))
            log.write_text("its last words")
            if is_ours:
                (folder := tmp_path / "output" / "001").mkdir(parents=True)
                (folder / "trial.log").write_text(trial_log)
            return "" if is_ours else stock_problem

        monkeypatch.setattr(sweeps, "_run", run)
        isolation = SimpleNamespace(run=lambda *args, **_: written.extend(args[2:]), close=bool)
        place = sweeps.Place("here", "local", tmp_path, gpus=2)
        results = {
            row.check: row.result for row in sweeps.time_sweeps(place, tmp_path, isolation, rows, deadline)
        }
        return results, configs, written

    return timed


def test_on_gpus_all_four_run_one_grid_that_is_sized_by_the_steps(timed):
    _, configs, (workload, steps) = timed()
    assert [each["resources"]["gpus"] for each in configs] == [1, 1, "auto", 0.25]
    assert {len(each["parameters"]["training.learning_rate"]) for each in configs} == {12}
    assert (workload.name, steps) == ("BERT-base", 100)
    assert configs[0]["model"]["config"] == {"use_kernels": False}


@pytest.mark.parametrize(
    ("seed", "gap", "status"),
    [
        ("passed", 0.25, "failed"),
        ("passed", 2**-10, "warning"),
        ("warning", 0.25, "warning"),
        ("warning", 2**-10, "measured"),
    ],
)
def test_losses_that_sharing_changes_fail_where_runs_repeat(timed, seed, gap, status):
    rows = [*ON_A_GPU, Row(SEED, "a", "T4", 1, Result(seed, ""))]
    shared = timed(rows, shared_loss=0.5 + gap)[0][sweeps.OURS_SHARED]
    assert (shared.status, shared.figures["loss_gap"]) == (status, gap)


def test_trials_that_could_not_be_forked_are_a_warning(timed):
    ours = timed(trial_log=f"{sweeps.SPARE_NOTE}: an import started CUDA.\n")[0][sweeps.OURS]
    assert ours.status == "warning" and "an import started CUDA" in ours.advice


def test_with_a_gpu_that_torch_cannot_use_they_run_tiny_on_the_cpu(timed):
    results, configs, (workload, _) = timed([*ON_A_GPU, Row(DRIVER, "b", "CPU", 1, Result("failed", ""))])
    assert ([each["resources"]["gpus"] for each in configs], workload.name) == ([0, 0], "tiny BERT")
    assert results[sweeps.OURS_SHARED].status == "skipped"


def test_only_the_last_gives_way_to_the_time_budget(timed):
    assert [each.status for each in timed(deadline=0)[0].values()] == ["measured"] * 3 + ["skipped"]


def test_stock_does_not_share_a_small_gpu(timed):
    small = Row(DRIVER, "b", "T4", 1, Result("passed", "", figures={"free_bytes": 8e9}))
    assert timed([*ON_A_GPU, small])[0][sweeps.STOCK_SHARED].status == "skipped"


def test_rays_folder_is_short_whatever_tmpdir_is(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 30)).mkdir()
    monkeypatch.setenv("RAY_TMPDIR", str(long))
    with sweeps._folder_for_ray() as folder:
        assert len(f"{folder}/ray/session_2026-01-01_00-00-00_000000_4194304/sockets/plasma_store") <= 107


def test_a_failed_sweep_stops_no_other(timed):
    results = timed(stock_problem="it did not end")[0]
    assert [each.status for each in results.values()] == ["failed", "measured", "measured", "failed"]
    assert "speed" not in results[sweeps.OURS].figures


def test_a_trial_that_does_not_complete_fails_its_sweep(timed):
    result = timed(outcome="collapsed")[0][sweeps.OURS]
    assert result.status == "failed" and result.detail.endswith("trial 001 collapsed: no memory")
    assert "    its last words" in table_lines([Row("sweep", "a", "T4", 1, result)], 1)


@pytest.mark.parametrize(
    ("code", "seconds", "problem"),
    [
        ("exit(3)", 60, "the command exited with status 3"),
        ("import time; time.sleep(600)", 1, "it did not end within 1 s"),
    ],
)
def test_a_command_that_fails_or_hangs_is_reported(tmp_path, monkeypatch, code, seconds, problem):
    monkeypatch.setattr(sweeps, "SWEEP_SECONDS", seconds)
    assert (
        sweeps._run([sys.executable, "-c", code], os.environ, tmp_path / "out", tmp_path / "log") == problem
    )


def test_the_json_holds_no_infinity():
    data = as_data([Row("recovery", "a", "T4", 1, Result("failed", "", figures={"gap": math.inf}))], 1)
    assert (data["passed"], data["rows"][0]["figures"]) == (False, {"gap": None})

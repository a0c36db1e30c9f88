"""Runs one sweep on embedded Ray, in which a trial ends in each way that a trial can."""

import json
import math
import re
from pathlib import Path

import psutil
import pytest

from tests.end_to_end.support import Records, by, needs_isolation, wait_for

RESTARTED = ["killed_once", "loses_its_worker", "poisons_the_device"]
OUTCOMES = {
    "fine": "completed",
    "splits": "completed",
    "collapses": "collapsed",
    "diverges": "diverged",
    "raises": "failed",
    "always_killed": "failed",
    "starves_nccl": "completed",
    "peaks": "completed",
    "climbs": "completed",
    **dict.fromkeys(RESTARTED, "completed"),
}


@pytest.fixture(scope="module")
def run(shared_project):
    project = shared_project
    project.write_scripted({"behaviour": list(OUTCOMES)}, memory={"min_batch_size": 4}, keep_models=2)
    # It gets its own network namespace, whose counters then show only what this sweep tried.
    counting = (
        'ip link set lo up; "$@"; status=$?; cat /proc/net/snmp /proc/net/snmp6 > counters; exit $status'
    )
    prefix = () if needs_isolation.args[0] else ("unshare", "--net", "sh", "-c", counting, "sh")
    return project.start("sweep", "--json", prefix=prefix, cold=True).ends_with(0)


@pytest.fixture(scope="module")
def trials(run):
    return by(run.summary, "behaviour")


@pytest.fixture(scope="module")
def records(run):
    return Records(run.summary)


def test_each_trial_ends_in_its_own_way(trials):
    assert {name: trial["outcome"] for name, trial in trials.items()} == OUTCOMES
    assert "KeyError: 'a bug in the script'" in trials["raises"]["reason"]
    assert "killed by SIGKILL, after 2 restarts" in trials["always_killed"]["reason"]
    assert "the training loss was nan" in trials["diverges"]["reason"]
    assert trials["raises"]["restarts"] == 0


def test_a_collapse_takes_no_step_and_says_what_to_change(trials):
    collapsed = trials["collapses"]
    assert (collapsed["settled_batch_size"], collapsed["optimizer_steps"], collapsed["score"]) == (2, 0, None)
    for part in ("only 2 rows fit at length 4", "lower memory.min_batch_size to 2", "CUDA out of memory"):
        assert part in collapsed["reason"]


def test_the_terminal_the_summary_and_mlflow_agree_on_the_sizes(run, trials, records):
    split = trials["splits"]
    assert (split["batch_size"], split["settled_batch_size"]) == (16, 5)
    assert (split["optimizer_steps"], split["examples_seen"]) == (30, 3 * 153)
    assert f"trial {split['trial_id']}: batch 16 requested, 5 settled" in run.err
    assert re.search(rf"{split['trial_id']} +\S+ +16 +5 +completed +behaviour=splits", run.err)
    logged = records.of(split).data.metrics
    assert (logged["batch_size"], logged["settled_batch_size"], logged["oom_count"]) == (
        16,
        5,
        split["oom_count"],
    )


@pytest.mark.parametrize("behaviour", RESTARTED)
def test_a_restart_changes_nothing_and_stays_in_its_run(run, trials, records, behaviour):
    restarted, fine = trials[behaviour], trials["fine"]
    assert restarted["restarts"] == 1
    assert f"trial {restarted['trial_id']}: it goes on from its checkpoint at step 13" in run.err
    for name in ("score", "optimizer_steps", "examples_seen"):
        assert restarted[name] == fine[name]
    for key in ("eval_loss", "learning_rate"):
        assert records.history(restarted, key) == records.history(fine, key)


def test_memory_that_needs_a_fresh_process_is_retried_smaller(trials):
    starved = trials["starves_nccl"]
    assert (starved["batch_size"], starved["settled_batch_size"], starved["optimizer_steps"]) == (16, 4, 30)


def test_the_peak_wins_and_its_weights_reproduce_the_score(run, trials):
    best = run.summary["best"]
    assert (best["trial_id"], best["score"]) == (trials["peaks"]["trial_id"], 0.99)
    assert best["test_metrics"]["recall@10"] == 0.99  # The script reads it from the weights.
    assert best["test_metrics"]["side"] is None


def test_only_the_best_models_stay_on_disk(run, trials):
    folder = Path(run.summary["directory"])
    left = {path.relative_to(folder).as_posix() for path in folder.glob("trials/*/*") if path.is_dir()}
    assert left == {f"trials/{trials[name]['trial_id']}/model" for name in ("peaks", "climbs")}
    assert not (folder / "inputs").exists()
    assert json.loads((folder / "summary.json").read_text()) == run.summary


def test_mlflow_has_one_parent_and_one_closed_run_for_each_trial(trials, records):
    assert len(records.all) == len(records.children) + 1 == len(trials) + 1
    for trial in trials.values():
        logged = records.of(trial)
        status = {"completed": "FINISHED", "failed": "FAILED"}.get(trial["outcome"], "KILLED")
        assert (logged.info.status, logged.data.tags["outcome"]) == (status, trial["outcome"])
        assert logged.data.tags["reason"] == (trial["reason"] or "")
        assert ("winner" in logged.data.tags) == (trial["rank"] == 1)
        assert logged.info.run_name == f"{trial['trial_id']} behaviour={trial['params']['behaviour']}"
        for key in logged.data.metrics:
            steps = [step for step, _ in records.history(trial, key)]
            assert steps == sorted(steps)
    assert records.parent.info.status == "FINISHED"


def test_a_run_holds_what_is_needed_to_reproduce_it(run, trials, records):
    logged = records.of(trials["fine"]).data
    assert set(logged.metrics) == {
        *("settled_batch_size", "batch_size", "oom_count", "peak_memory_mb", "examples_per_second"),
        *(
            "device_seconds",
            "inference_ms_per_example",
            "train_loss",
            "learning_rate",
            "eval_loss",
            "eval_recall_at_10",
            "eval_side",
            "score",
            "optimizer_steps",
            "outcome_order",
        ),
    }
    assert math.isnan(logged.metrics["eval_side"])
    assert [step for step, _ in records.history(trials["fine"], "eval_loss")] == [153, 306, 459]
    assert logged.params.items() >= {"behaviour": "fine", "training.learning_rate": "0.3"}.items()
    assert logged.tags.keys() >= {"seed", "data_fingerprint", "version.transformers", "device", "exactness"}
    artifacts = records.client.list_artifacts(records.parent.info.run_id)
    assert {each.path for each in artifacts} >= {"config.yaml", "summary.json"}
    assert records.parent.data.metrics["best_score"] == 0.99


def test_the_output_has_none_of_rays_noise(run):
    progress, _, closing = run.err.partition("\nSweep x completed")
    assert all(re.match(r"Sweep x/|\d\d:\d\d:\d\d trial \d{3}: ", line) for line in progress.splitlines())
    assert re.search(r"MLflow: +python -m orchestrator ui /\S+/x.yaml\n", closing)


def test_nothing_is_left_running_or_lying_about(run, shared_project):
    assert wait_for(lambda: not shared_project.processes(), "the sweep's processes to end")
    assert not (shared_project.root / "mlruns").exists()


@needs_isolation
def test_nothing_tries_to_leave_the_machine(run, shared_project):
    lines = [line.split() for line in (shared_project.root / "counters").read_text().splitlines()]
    names, values = (line for line in lines if line[0] == "Ip:")
    counters = dict(zip(names, values, strict=True)) | {line[0]: line[1] for line in lines}
    assert (counters["OutNoRoutes"], counters.get("Ip6OutNoRoutes", "0")) == ("0", "0")


@pytest.mark.skipif(psutil.virtual_memory().available < 17e9, reason="needs 17 GB of free memory")
def test_a_kill_by_rays_memory_monitor_restarts_the_trial_with_smaller_micro_batches(project):
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    project.write_scripted({"behaviour": ["fills_the_host"]})
    # The threshold leaves free memory for the tests that run beside this one.
    threshold = (get_used_memory() + 7e9) / get_system_memory()
    run = project.start("sweep", "--json", RAY_memory_usage_threshold=str(threshold), HOG_GB="13").ends_with(
        0
    )
    (trial,) = run.summary["trials"]
    assert (trial["outcome"], trial["batch_size"], trial["optimizer_steps"]) == ("completed", 16, 30)
    assert trial["settled_batch_size"] <= 8
    assert "host memory" in Records(run.summary).of(trial).data.tags["last_restart"]

"""Runs one sweep on a whole logical GPU, and again with `resources.gpus: auto`."""

import json
from pathlib import Path

import pytest

from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.events import TrialEnded, TrialRequeued
from orchestrator.report.final_summary import closing_lines
from orchestrator.report.plan import plan_lines
from tests.end_to_end.support import Records
from trials.records import Started

# A device that does not exist keeps the GPU logical, on a machine with a real one too.
ONE_GPU = {
    "RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 1}',
    "CUDA_VISIBLE_DEVICES": "99",
    "TRIALS_LOGICAL_GPUS": "1",
}
SAME = ("params", "outcome", "score", "settled_batch_size", "oom_count", "examples_seen", "restarts")


@pytest.fixture(scope="module")
def sweeps(shared_project):
    project = shared_project
    project.write_scripted(
        {"behaviour": ["waits_for_a_neighbour", "grows", "fine", "splits"]},
        training={"batch_size": 16, "num_train_epochs": 30, "optim": "sgd", "learning_rate": 0.3},
        memory={"limit": "40MB", "min_batch_size": 4},
        recovery={"checkpoint_seconds": 1, "max_restarts": 0},
        scheduler="none",
    )
    (project.signs / "neighbour").touch()
    whole = project.start("sweep", "--json", **ONE_GPU).ends_with(0).summary
    (project.signs / "neighbour").unlink()
    (project.folder / "sweeps" / "memory-book.json").unlink()  # Its hints would save some OOM errors.
    return whole, project.start("sweep", "--json", "--set", "resources.gpus=auto", **ONE_GPU).ends_with(
        0
    ).summary


def events_of(summary):
    return [event for event, _ in read_events(Path(summary["directory"], "ledger.jsonl"))]


def first_time(events, kind, trial="001"):
    found = (event for event in events if isinstance(getattr(event, "record", event), kind))
    return next(event.time for event in found if event.trial == trial)


def test_shared_trials_get_the_scores_of_whole_gpus_even_after_outgrowing_a_share(sweeps):
    whole, shared = ([{key: trial[key] for key in SAME} for trial in each["trials"]] for each in sweeps)
    assert shared == whole
    assert [trial["outcome"] for trial in shared] == ["completed"] * 4
    assert sweeps[1]["best"]["test_metrics"] == sweeps[0]["best"]["test_metrics"]
    events = events_of(sweeps[1])
    grown = next(event for event in events if isinstance(event, TrialRequeued))
    assert (grown.trial, "outgrown its 50% of the GPU" in grown.reason) == ("002", True)
    assert first_time(events, Started, "002") < first_time(events, TrialEnded)


def test_the_cost_is_in_the_summary_and_in_mlflow_and_counts_a_shared_gpu_once(sweeps):
    for summary in sweeps:
        records, events = Records(summary), events_of(summary)
        costs = [trial["device_seconds"] for trial in summary["trials"]]
        assert [records.of(trial).data.metrics["device_seconds"] for trial in summary["trials"]] == costs
        assert records.parent.data.metrics["device_seconds"] == summary["device_seconds"]
        assert summary["device_seconds"] == pytest.approx(sum(costs), abs=0.01)
        started, ended = (first_time(events, kind) for kind in (Started, TrialEnded))
        assert min(costs) > 0
        assert ended - started < sum(costs) < events[-1].time - events[0].time


def test_the_closing_lines_give_the_cost(sweeps):
    for summary in sweeps:
        assert any(line.startswith("Cost:") for line in closing_lines(summary))
    assert [trial["needed_gpu_share"] < 0.1 for trial in sweeps[0]["trials"]] == [True, False, True, False]


def test_a_plan_shows_how_many_trials_fit_on_a_gpu(sweeps, shared_project):
    options = ("--json", "--set", "resources.gpus=auto", "--set", "parameters.behaviour=[fine, splits]")
    plan = json.loads(shared_project.start("plan", *options, **ONE_GPU).ends_with(0).out)
    assert [each["trials_per_gpu"] for each in plan["settings"]] == [2, 1]
    assert "up to 2" in "\n".join(plan_lines(plan))

"""A sweep of identical trials is interrupted in every way, while its MLflow server comes and goes."""

import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.end_to_end.support import Records, TrackingServer, by, wait_for

PASSWORD = "hunter2-secret"


def held_at(project, twin):
    for earlier in project.signs.glob("hold-*"):
        earlier.unlink()
    (project.signs / f"hold-fine-{twin}").touch()
    run = project.start("sweep", "--resume", "--json")
    run.wait_for((project.signs / f"held-fine-{twin}").exists, f"trial {twin}")
    return run


@pytest.fixture(scope="module")
def story(shared_project):
    project, told = shared_project, SimpleNamespace()
    server = TrackingServer(project.root).start()
    project.write_scripted(
        {"twin": [1, 2, 3, 4, 5]},
        search={"max_trials": 4},
        resources={"max_concurrent": 1},
        mlflow={"tracking_uri": server.uri.replace("//", f"//ada:{PASSWORD}@")},
        # The first two trials are saved only because they are interrupted.
        recovery={"checkpoint_seconds": "${CHECKPOINT_SECONDS:-1000}"},
    )
    try:
        server.ready()
        run = held_at(project, 2)
        status, second = project.start("status", "--json"), project.start("sweep", "--resume")
        told.while_running, told.second_driver = status.ends_with(0).summary, second.ends_with(75)
        run.press_ctrl_c()
        told.after_sigint = run.ends_with(130).summary
        told.runs_after_sigint = Records(told.after_sigint, server.uri)

        told.refused = project.start("sweep", "--resume", "--set", "training.learning_rate=0.1").ends_with(2)
        run = held_at(project, 3)
        run.process.send_signal(signal.SIGTERM)
        told.after_sigterm = run.ends_with(143)

        project.environment["CHECKPOINT_SECONDS"] = "0"
        run = held_at(project, 4)
        server.stop()
        run.process.kill()
        wait_for(lambda: not project.processes(), "the killed sweep's processes to end")
        told.after_sigkill = project.start("status", "--json").ends_with(0).summary

        (project.signs / "hold-fine-4").unlink()
        told.without_mlflow = project.start(
            "sweep", "--resume", "--json", "--set", "search.max_trials=5"
        ).ends_with(0)
        server.start().ready()
        project.start("sync").ends_with(0)
        told.summary = project.start("status", "--json").ends_with(0).summary
        told.records = Records(told.summary, server.uri)
        yield told
    finally:
        server.stop()


def outcomes(summary):
    return [trial["outcome"] for trial in summary["trials"]]


def test_status_shows_a_running_sweep_and_a_second_driver_is_refused(story):
    assert (story.while_running["status"], outcomes(story.while_running)) == ("running", ["completed", None])
    assert "another process is running the sweep" in story.second_driver.err


def test_a_signal_saves_and_closes_the_runs(story):
    assert (story.after_sigint["status"], outcomes(story.after_sigint)) == (
        "interrupted",
        ["completed", "interrupted"],
    )
    assert sorted(run.info.status for run in story.runs_after_sigint.all) == ["FINISHED", "KILLED", "KILLED"]
    stopped_at = story.after_sigint["trials"][1]["optimizer_steps"]
    assert f"trial 002: it goes on from its checkpoint at step {stopped_at}" in story.after_sigterm.err
    assert "trial 001" not in story.after_sigterm.err.partition("\nSweep x interrupted")[0]
    assert story.after_sigterm.summary["reason"] == "interrupted by SIGTERM"


def test_a_resume_that_would_change_results_is_refused_with_the_difference(story):
    assert "training.learning_rate: was 0.3, is now 0.1" in story.refused.err
    assert "Traceback" not in story.refused.err


def test_status_knows_that_a_killed_sweep_is_not_running(story):
    assert story.after_sigkill["status"] == "interrupted"
    assert outcomes(story.after_sigkill) == ["completed"] * 3 + ["interrupted"]


def test_the_resumed_trials_end_as_the_undisturbed_one_did(story):
    trials = by(story.summary, "twin")
    assert story.summary["directory"] == story.after_sigint["directory"]
    assert (story.summary["status"], outcomes(story.summary)) == ("completed", ["completed"] * 5)
    for twin in (2, 3, 4, 5):
        assert trials[twin]["score"] == trials[1]["score"]
        assert trials[twin]["examples_seen"] == trials[1]["examples_seen"]


def test_records_wait_out_an_outage_and_arrive_once(story):
    assert "MLflow is down" in story.without_mlflow.err
    assert "python -m orchestrator sync" in story.without_mlflow.err
    records, trials = story.records, story.summary["trials"]
    assert [run.info.status for run in records.all] == ["FINISHED"] * 6
    for trial in trials:
        for key in ("eval_loss", "learning_rate"):
            assert records.history(trial, key) == records.history(trials[0], key)


def test_the_password_is_nowhere(story, shared_project):
    outputs = [*shared_project.root.glob("*.out"), *shared_project.root.glob("*.err")]
    stored = [*Path(story.summary["directory"]).rglob("*"), *shared_project.root.glob("mlartifacts/**/*")]
    for path in filter(Path.is_file, [*outputs, *stored, shared_project.root / "server.db"]):
        assert PASSWORD.encode() not in path.read_bytes(), path

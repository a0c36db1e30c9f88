"""Sweeps, `retrain`, `rollback` and `predict` against a real MLflow server, behind a proxy that fails."""

import os
import signal
import sys
import threading
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from mlflow.entities import ViewType

from orchestrator.config.loader import load_config
from orchestrator.ledger.sweep_dir import Locked
from orchestrator.predicting.model_source import model_folder
from orchestrator.sweep.sync import sync_sweeps
from orchestrator.tracking import writer
from orchestrator.tracking.connection import open_client
from orchestrator.tracking.failures import retries
from orchestrator.tracking.models import client as patient_client
from orchestrator.tracking.models.decision_log import DecisionLog
from tests.end_to_end.flaky_proxy import RESET, FlakyProxy
from tests.end_to_end.support import TrackingServer, empty_database, free_port, wait_for
from tests.orchestrator.retraining.support import Killed, registry_of
from tests.orchestrator.support import Play, training
from tests.orchestrator.tracking.support import add_empty_store, writer_of
from trials.errors import InputError
from trials.storage import StorageFailed


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    if request.config.pluginmanager.has_plugin("tests.postgres"):
        yield request.getfixturevalue("postgres_server")
        return
    folder = add_empty_store(tmp_path_factory.mktemp("server"), tmp_path_factory)
    server = TrackingServer(folder, f"sqlite:///{folder}/sweeps/mlflow.db")
    try:
        yield server.start().ready()
    finally:
        server.stop()


@pytest.fixture
def client(server):
    empty_database(server.database)
    return open_client(server.uri)


@pytest.fixture
def proxy(server, client, project, short_waits, monkeypatch):
    """Makes the proxy the project's store."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setattr(writer, "FILES_SECONDS", 0.1)
    with closing(FlakyProxy(server.uri)) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.uri)
        yield proxy


@pytest.fixture
def patient(monkeypatch, short_waits):
    for name in ("failures.retries.PATIENCE_SECONDS", "writer.PATIENCE_SECONDS", "write_check.RETRY_SECONDS"):
        monkeypatch.setattr(f"orchestrator.tracking.{name}", 60)


def swept(project, *overrides):
    return Play(load_config(project.folder / "x.yaml", overrides)).run(lambda trial: training([0.5]))


def runs(client, experiment="x", view=ViewType.ACTIVE_ONLY):
    found = client.get_experiment_by_name(experiment).experiment_id
    return client.search_runs([found], run_view_type=view, order_by=["attributes.start_time"])


def statuses(client):
    return [run.info.status for run in runs(client)]


@pytest.fixture
def without_boto3(monkeypatch):
    class Finder:
        def find_spec(name, path, target=None):
            if name.partition(".")[0] in ("boto3", "botocore"):
                raise ModuleNotFoundError("No module named 'boto3'", name="boto3")

    for name in [name for name in sys.modules if name.partition(".")[0] in ("boto3", "botocore")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "meta_path", [Finder, *sys.meta_path])


def test_the_check_stores_a_run_and_a_file_and_leaves_nothing_in_sight(project, proxy, client, patient):
    play = swept(project)
    proxy.refuse(3)
    writer_of(play).connect()
    (checked,) = runs(client, view=ViewType.DELETED_ONLY)
    assert [each.path for each in client.list_artifacts(checked.info.run_id)] == ["check.txt"]
    assert runs(client) == []

    proxy.refuse(2, RESET, "runs/delete")  # The server goes down in the middle of the next check.
    writer_of(play).connect()
    assert len(runs(client)) == 1
    assert writer_of(play).finish()
    assert [run.data.tags.get("trial_id") for run in runs(client)] == [None, "001"]


def test_a_user_who_may_not_delete_runs_is_left_with_one_for_all_checks(project, proxy, client):
    proxy.refuse(9, 403, "runs/delete")
    for _ in range(2):
        writer_of(swept(project)).connect()
    assert statuses(client) == ["FINISHED"]


def test_what_can_never_work_is_refused_with_the_fix(project, proxy, server, client, without_boto3):
    def refusal(*overrides):
        with pytest.raises(InputError, match=r"^mlflow\.tracking_uri: ") as raised:
            writer_of(swept(project, *overrides), print).connect()
        proxy.heal()
        return str(raised.value)

    unknown_host = f"mlflow.tracking_uri=http://127.1:{server.port}"  # It is 127.0.0.1 by another name.
    assert "Invalid Host header" in (said := refusal(unknown_host)) and "--allowed-hosts" in said
    with pytest.raises(InputError, match="--allowed-hosts"):
        project.retrain(unknown_host)
    proxy.refuse(1, 401)
    assert "MLFLOW_TRACKING_PASSWORD" in refusal()
    proxy.refuse(1, 403, "runs/create")
    assert "a user who may write there" in refusal()
    proxy.refuse(9999, 500, "PUT")
    assert "--artifacts-destination" in refusal()
    client.create_experiment("bucket", "s3://bucket/runs")
    said = refusal("mlflow.experiment=bucket")
    assert "s3://bucket/runs: No module named 'boto3'. Install that library" in said
    client.create_experiment("disk", str(project.folder / "x.yaml" / "runs"))
    assert "Not a directory" in (said := refusal("mlflow.experiment=disk")) and "write there" in said
    assert runs(client) == runs(client, "bucket") == runs(client, "disk") == []


def test_a_server_that_is_down_busy_or_hung_is_not_refused(project, proxy, monkeypatch):
    monkeypatch.setattr(writer, "RETRY_SECONDS", 0.1)
    writer_of(swept(project, f"mlflow.tracking_uri=http://127.0.0.1:{free_port()}")).connect()
    for status, path in ((503, ""), (429, "PUT"), (502, "PUT")):
        proxy.refuse(9999, status, path)
        writer_of(swept(project)).connect()
        assert 0 < proxy.heal() < 9999
    monkeypatch.setattr(writer, "CONNECT_SECONDS", 0.1)
    proxy.refuse(1, retry_after=3600)
    writer_of(swept(project)).connect()


def test_a_bucket_that_is_down_for_a_moment_is_waited_for(project, proxy, client, monkeypatch):
    monkeypatch.setattr(writer, "FILES_SECONDS", 60)
    proxy.refuse(9999, 500, "PUT")
    warnings = []
    writer_of(swept(project), lambda text: warnings.append((text, proxy.heal()))).connect()
    assert len(warnings) == 1 and "Trying again" in warnings[0][0] and runs(client) == []


def test_runs_close_when_their_files_are_refused_and_sync_sends_those_later(project, proxy, client):
    play, warnings = swept(project), []
    proxy.refuse(9999, 500, "PUT")
    assert not writer_of(play, warnings.append).finish()
    assert statuses(client) == ["FINISHED"] * 2
    assert "MLflow takes runs, but not their files" in warnings[0] and "is down" not in " ".join(warnings)
    assert not sync_sweeps(play.loaded, print)
    proxy.heal()
    assert sync_sweeps(play.loaded, pytest.fail)
    files = [each.path for each in client.list_artifacts(play.state.run_id)]
    assert files == ["config.yaml", "report.html", "summary.json"]


def test_a_missing_library_is_named_once_a_sweep_runs_and_its_runs_close(
    project, proxy, client, without_boto3
):
    client.create_experiment("x", "s3://bucket/runs")
    warnings = []
    assert not writer_of(swept(project), warnings.append).finish()
    assert statuses(client) == ["FINISHED"] * 2
    assert "No module named 'boto3'" in warnings[0] and "is down" not in " ".join(warnings)


def test_the_last_delivery_outlasts_a_burst_unless_a_signal_has_come(
    project, proxy, client, patient, monkeypatch
):
    play, warnings = swept(project), []
    proxy.refuse(9999)
    with monkeypatch.context() as patch:
        for name in ("FIRST_WAIT", "LONGEST_WAIT"):
            patch.setattr(retries, name, 50)
        patch.setattr(writer, "HURRIED_SECONDS", 3600)
        hurried = writer_of(play, warnings.append)
        assert not hurried.finish(is_hurried=lambda: bool(warnings))
    assert warnings[0].startswith("MLflow is busy") and proxy.refused == 4  # One more try follows the signal.
    proxy.heal()
    for path in ("", "runs/create", "log-batch", "PUT", "set-experiment-tag"):
        proxy.refuse(3, path=path)
    proxy.lose_answers(1, path="runs/create")
    assert writer_of(play, print).finish() and proxy.heal() == 0
    assert statuses(client) == ["FINISHED"] * 2
    assert runs(client)[0].data.tags["report"] == "report.html"


def test_any_call_may_fail_before_or_after_it_takes_effect(project, proxy, client, patient):
    def fail_each_kind_of_call():
        """Each fails more often than MLflow's own retries make up for."""
        for number, call in enumerate(calls):
            proxy.refuse(2, (429, 503, RESET)[number % 3], call)
            proxy.lose_answers(1 if "create" in call else 2, (502, RESET, 500)[number % 3], call)

    assert project.retrain() == ("promoted", 1)
    calls = sorted({each.partition("?")[0] for each in proxy.requests if "/artifacts/" not in each})
    calls += ["model.safetensors"] * 2
    assert any("model-versions/create" in call for call in calls)
    fail_each_kind_of_call()
    assert project.retrain(force=True) == ("promoted", 2)
    proxy.heal()
    proxy.lose_answers(1, path="runs/create")
    proxy.refuse(5, path="registered-models/alias")
    assert project.rollback() == 1
    proxy.refuse(2, 503)
    proxy.refuse(5, path="model.safetensors")
    with model_folder("models:/x@champion", None) as folder:
        weights = (folder / "model.safetensors").read_bytes()
    assert weights == (project.folder / "model" / "model.safetensors").read_bytes() and proxy.heal() == 0
    assert project.versions() == {1: "promoted", 2: "rolled_back"}
    decisions = [(run.data.tags["decision"], run.info.status) for run in runs(client, "x decisions")]
    assert decisions == [(each, "FINISHED") for each in ("promoted", "promoted", "rolled_back")]
    assert statuses(client) == ["FINISHED"] * 4


def test_retrain_sends_what_its_sweep_could_not_and_a_kill_repeats_no_decision(
    project, proxy, client, monkeypatch
):
    monkeypatch.setattr("tests.orchestrator.retraining.support.writer_of", lambda *_: mock.Mock())
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(DecisionLog, "record", then_killed(DecisionLog.record))
        project.retrain()
    assert statuses(client) == ["FINISHED"] * 2 and len(runs(client, "x decisions")) == 1
    assert (project.retrain(), project.sweeps) == (("promoted", 1), 1)
    assert len(runs(client, "x decisions")) == 1


def then_killed(method):
    def call(*arguments, **keywords):
        method(*arguments, **keywords)
        raise Killed

    return call


def test_retry_after_is_heeded_within_a_limit_and_a_signal_ends_the_wait(project, proxy, monkeypatch):
    def interrupt(number, frame):
        raise Killed

    def send_when_refused():
        wait_for(lambda: proxy.refused == 2, "the refusal")
        os.kill(os.getpid(), signal.SIGUSR1)

    proxy.refuse(2, retry_after=3600, path="registered-models/get")
    with monkeypatch.context() as patch, pytest.raises(StorageFailed, match="no answer in 2 seconds"):
        patch.setattr(patient_client, "CALL_SECONDS", 2)
        project.rollback()
    assert proxy.refused == 1
    before = signal.signal(signal.SIGUSR1, interrupt)
    threading.Thread(target=send_when_refused).start()
    try:
        with pytest.raises(Killed):
            project.rollback()
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_registry_that_cannot_take_the_winner_is_refused_before_the_sweep(project, proxy, client):
    for status, path, problem in (
        (403, "registered-models/create", "a user who may write there"),
        (404, "registered-models", "It has no model registry"),
    ):
        proxy.refuse(1, status, path)
        with pytest.raises(InputError, match=f"mlflow.tracking_uri: .*{problem}"):
            project.retrain()
    assert project.sweeps == 0
    project.while_sweeping = lambda: client.search_registered_models() == [] or pytest.fail("litter")
    assert project.retrain() == ("promoted", 1)
    proxy.refuse(1, 403, "registered-models/set-tag")
    with pytest.raises(InputError, match="a user who may write there"):
        project.retrain(force=True)
    assert project.sweeps == 1 and client.get_registered_model("x").tags == {}


@pytest.mark.parametrize("on_the_server", ["registry", "tracking"])
def test_a_registry_apart_from_tracking(project, server, client, on_the_server, monkeypatch, tmp_path):
    database = f"sqlite:///{project.folder}/sweeps/mlflow.db"
    tracking, registry = (database, server.uri) if on_the_server == "registry" else (server.uri, database)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    assert [project.retrain(force=True) for _ in range(2)] == [("promoted", 1), ("promoted", 2)]
    assert (project.retrain(), project.rollback()) == (("skipped", 2), 1)
    assert int(open_client(registry).get_model_version_by_alias("x", "champion").version) == 1
    assert open_client(tracking).search_registered_models() == []
    assert open_client(registry).get_experiment_by_name("x decisions") is None
    with model_folder("models:/x@champion", None) as folder:
        assert Path(folder, "model.safetensors").exists()
    if registry == database:  # Jobs with other folders and trackers share the registry's lock.
        with registry_of(load_config(project.folder / "x.yaml")), pytest.raises(Locked):
            project.retrain(
                f"output_dir={tmp_path}/other", f"mlflow.tracking_uri=sqlite:///{tmp_path}/own.db"
            )


@pytest.mark.parametrize(
    ("variable", "uri", "problem"),
    [
        (
            "MLFLOW_TRACKING_URI",
            "databricks",
            "mlflow.tracking_uri: .* has no aliases. Set MLFLOW_REGISTRY_URI",
        ),
        ("MLFLOW_REGISTRY_URI", "databricks-uc://profile", "MLFLOW_REGISTRY_URI: .* needs a signature"),
        ("MLFLOW_REGISTRY_URI", "uc:http://127.0.0.1:1", "MLFLOW_REGISTRY_URI: .* neither aliases nor tags"),
        ("MLFLOW_REGISTRY_URI", "./models", "MLFLOW_REGISTRY_URI: .* would be a file store"),
    ],
)
def test_a_kind_of_registry_that_cannot_work_is_refused_unopened(
    project, monkeypatch, variable, uri, problem
):
    monkeypatch.setattr(patient_client, "open_client", lambda *_: pytest.fail("it was opened"))
    monkeypatch.setenv(variable, uri)
    with pytest.raises(InputError, match=problem):
        project.retrain()

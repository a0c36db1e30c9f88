"""Moves and copies a real SQLite store."""

import os
import shutil
import sqlite3
from contextlib import closing
from urllib.parse import quote

import pytest

from orchestrator.tracking.connection import ensure_experiment, open_client
from orchestrator.tracking.database import relocation, tidy_database
from orchestrator.tracking.models.client import Client
from orchestrator.tracking.store import Store
from tests.orchestrator.tracking.support import add_empty_store


def uri_of(project):
    return f"sqlite:///{project}/sweeps/mlflow.db"


def forget_artifact_locations():
    """MLflow keeps each run's for the life of a process, and a command opens only one copy of a store."""
    from mlflow.tracking._tracking_service import utils

    utils._artifact_repos_cache.clear()


def dump(project):
    with closing(sqlite3.connect(project / "sweeps" / "mlflow.db")) as connection:
        return [line for line in connection.iterdump() if line.startswith("INSERT")]


def mentions(project, folder):
    return [line for line in dump(project) if str(folder) in line or quote(str(folder)) in line]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    from mlflow.entities import TraceInfo, TraceLocation, TraceState

    root = tmp_path_factory.mktemp("store")
    (project := root / "my 100% prøject").mkdir()
    client, sweeps = open_client(uri_of(add_empty_store(project, tmp_path_factory))), project / "sweeps"
    (sweeps / "x" / "1").mkdir(parents=True)
    experiment = ensure_experiment(client, "x", sweeps).experiment_id
    run = client.create_run(experiment, tags={"sweep.directory": str(sweeps / "x" / "1")}).info
    client.log_text(run.run_id, "weights", "model/file")
    client.create_registered_model("x")
    client.create_model_version("x", f"{run.artifact_uri}/model", run.run_id)
    client.create_logged_model(experiment)
    trace = TraceInfo("tr-1", TraceLocation.from_experiment_id(experiment), 1, TraceState.OK)
    client._tracking_client.store.start_trace(trace)
    for name, place in {
        "in the project": str(project / "mine"),
        "elsewhere": (root / "elsewhere" / "mlflow-artifacts").as_uri(),
        "a neighbour": (root / f"{project.name}2" / "sweeps" / "mlflow-artifacts").as_uri(),
    }.items():
        client.log_text(client.create_run(client.create_experiment(name, place)).info.run_id, name, "file")
    client.create_experiment("bucket", f"s3://bucket{root}/sweeps/mlflow-artifacts")
    return project


@pytest.mark.parametrize("place", ["deep/er 50%/new", "sweeps"])
def test_all_that_lay_in_the_project_follows_it_and_nothing_else(original, tmp_path, place):
    before, copy = dump(original), shutil.copytree(original, tmp_path / place)
    forget_artifact_locations()
    client = open_client(uri_of(copy))
    changed = [old for old, new in zip(before, dump(copy), strict=True) if old != new]
    assert changed == mentions(original, f"{original}/") and mentions(copy, f"{original}/") == []
    tables = {line.split('"')[1] for line in changed}
    assert tables == {"experiments", "runs", "tags", "logged_models", "model_versions", "trace_tags"}
    version = client.get_model_version("x", "1")
    assert client.get_model_version_download_uri("x", "1").startswith(f"{copy.as_uri()}/sweeps/")
    client.log_text(version.run_id, "new", "model/other")
    assert [each.path for each in client.list_artifacts(version.run_id, "model")] == [
        "model/file",
        "model/other",
    ]
    assert dump(original) == before and not list(original.rglob("other"))
    again = copy.rename(tmp_path / "again")
    tidy_database(uri_of(again))
    assert len(mentions(again, again)) == len(changed)


def test_a_backup_without_the_artifacts_does_not_write_to_the_originals(original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy", ignore=shutil.ignore_patterns("mlflow-artifacts"))
    tidy_database(uri_of(copy))
    assert mentions(copy, f"{original}/") == []


def test_what_lay_beside_the_store_and_has_stayed_there_keeps_its_location(tmp_path, tmp_path_factory):
    (old := tmp_path / "old").mkdir()
    client, sweeps = open_client(uri_of(add_empty_store(old, tmp_path_factory))), old / "sweeps"
    mine = client.create_experiment("mine", str(sweeps / "mlruns" / "1"))
    for experiment in (mine, ensure_experiment(client, "x", sweeps).experiment_id):
        client.log_text(client.create_run(experiment).info.run_id, "weights", "file")
    before = mentions(old, sweeps / "mlruns")
    ((new := tmp_path / "new") / "sweeps" / "mlruns").mkdir(parents=True)
    for name in ("mlflow.db", "mlflow-artifacts"):
        (sweeps / name).rename(new / "sweeps" / name)
    tidy_database(uri_of(new))
    assert mentions(new, old) == before and len(before) == len(mentions(new, new)) == 2


def test_a_job_stores_its_files_in_place_after_the_store_was_opened_under_another_path(
    tmp_path, tmp_path_factory
):
    """A volume has one path in a container, and another for a `ui` on its host."""
    (inside := tmp_path / "container").mkdir()
    uri, outside = uri_of(add_empty_store(inside, tmp_path_factory)), tmp_path / "host"
    store, client = Store(uri), Client(uri, uri)
    experiment = store.experiment("x", inside / "sweeps").id
    store.log_text(store.create_run(experiment, 0, {}, "first"), "a", "file")
    (model := tmp_path / "model").mkdir()
    (model / "file").touch()
    for write in (lambda run: store.log_text(run, "a", "file"), lambda run: client.upload(run, model, "m")):
        tidy_database(uri_of(inside.rename(outside)))
        outside.rename(inside)
        write(store.create_run(experiment, 0, {}, "later"))
    assert len(list(inside.rglob("file"))) == 3 and not outside.exists()


def test_a_store_in_which_retrain_has_only_begun_follows_too(tmp_path, tmp_path_factory):
    (old := tmp_path / "old").mkdir()
    ensure_experiment(open_client(uri_of(add_empty_store(old, tmp_path_factory))), "x decisions", old)
    tidy_database(uri_of(new := old.rename(tmp_path / "new")))
    assert mentions(new, old) == [] != mentions(new, new)


def test_a_database_that_has_moved_alone_or_is_reached_by_a_link_stays_as_it_is(original, tmp_path):
    before, alone, linked = dump(original), tmp_path / "alone", tmp_path / "linked"
    (alone / "sweeps").mkdir(parents=True)
    shutil.copy(original / "sweeps" / "mlflow.db", alone / "sweeps")
    linked.symlink_to(original)
    hard_linked = shutil.copytree(original, tmp_path / "hard", copy_function=os.link)
    for project in (original, alone, linked, hard_linked):
        tidy_database(uri_of(project))
        assert dump(project) == before


def test_a_relocation_that_fails_changes_nothing(original, tmp_path, monkeypatch):
    copy = shutil.copytree(original, tmp_path / "copy")
    monkeypatch.setattr(relocation, "_LOCATIONS", (*relocation._LOCATIONS, ("runs", "missing", "1")))
    with pytest.raises(sqlite3.OperationalError):
        tidy_database(uri_of(copy))
    assert dump(copy) == dump(original)


def test_the_drafts_of_a_killed_creation_are_cleared_and_the_users_files_stay(tmp_path):
    (sweeps := tmp_path / "sweeps").mkdir()
    own = {".mlflow.db.backup", f".other.db.{'a' * 32}", f".mlflow.db.{'a' * 32}.txt"}
    for name in (*own, f".mlflow.db.{'a' * 32}", f".mlflow.db.{'b' * 32}-journal"):
        (sweeps / name).touch()
    tidy_database(uri_of(tmp_path))  # A live job may be writing one of them.
    assert len(list(sweeps.iterdir())) == 5
    open_client(uri_of(tmp_path))
    assert {each.name for each in sweeps.iterdir()} == own | {"mlflow.db"}

"""The writer against a real MLflow store, through the process that talks to it."""

import contextlib
import multiprocessing
import os
import signal
import sqlite3

import psutil
import pytest
from mlflow import MlflowClient

from orchestrator.ledger.summary import summarise
from orchestrator.tracking.connection import open_client
from orchestrator.tracking.store_process import StoreProcess
from orchestrator.tracking.writer import Writer
from tests.end_to_end.support import Records
from tests.orchestrator.support import Play, configured, training
from tests.orchestrator.tracking.support import add_empty_store
from trials.errors import InputError


@contextlib.contextmanager
def writing(play, warn=pytest.fail):
    """Yields a writer, and the process that it talks through."""
    mlflow, before = play.loaded.config.mlflow, set(multiprocessing.active_children())
    with contextlib.closing(StoreProcess(mlflow.tracking_uri)) as store:
        (process,) = set(multiprocessing.active_children()) - before
        yield Writer(mlflow, play.folder, play.ledger, warn, play.loaded.path, store.store()), process
    assert not process.is_alive()


@pytest.fixture
def play(tmp_path, tmp_path_factory):
    add_empty_store(tmp_path, tmp_path_factory)
    return Play(configured(tmp_path, {"style": ["x", "y"]})).run(lambda trial: training([0.1, 0.2]))


def check_has_arrived(play):
    summary = summarise(play.state, play.folder)
    records = Records(summary)
    assert [run.info.status for run in records.all] == ["FINISHED"] * 3
    assert records.history(summary["trials"][1], "eval_quality") == [(100, 0.1), (200, 0.2)]
    assert records.parent.data.tags["report"] == "report.html"


def test_the_records_arrive_from_that_process_even_after_ctrl_c(play, monkeypatch):
    with writing(play) as (writer, process), monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "__init__", None)  # This process cannot talk to MLflow.
        os.kill(process.pid, signal.SIGINT)
        assert writer.finish()
    check_has_arrived(play)


def test_it_follows_the_driver_out_of_a_folder(play, tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    with writing(play) as (writer, process):
        monkeypatch.chdir(tmp_path)
        writer.connect()
        assert psutil.Process(process.pid).cwd() == str(tmp_path.resolve())


def test_the_driver_takes_over_from_a_dead_process(play):
    with writing(play) as (writer, process):
        writer.connect()
        process.kill()
        process.join()
        assert writer.finish()
    check_has_arrived(play)


def test_an_error_keeps_its_code(play):
    with writing(play) as (writer, _):
        writer.connect()
        store = writer._runs._store
        with pytest.raises(Exception, match="no-such-run") as caught:
            store.set_tag("no-such-run", "a", "b")
    assert caught.value.error_code == "RESOURCE_DOES_NOT_EXIST"


def test_a_store_that_mlflow_does_not_know_is_refused(tmp_path):
    play = Play(configured(tmp_path, {}, mlflow={"tracking_uri": "gopher://127.0.0.1/x"}))
    with writing(play) as (writer, _), pytest.raises(InputError, match="cannot use gopher"):
        writer.connect()


@pytest.mark.sqlite_only
def test_a_store_that_was_migrated_in_memory_has_the_schema_of_mlflows_own(tmp_path):
    ours, theirs = tmp_path / "ours.db", tmp_path / "theirs.db"
    open_client(f"sqlite:///{ours}")
    MlflowClient(f"sqlite:///{theirs}", registry_uri=f"sqlite:///{theirs}").search_experiments()

    def contents(path):
        with contextlib.closing(sqlite3.connect(path)) as database:
            # A table's constraints are written in no fixed order.
            entries = database.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL")
            schema = {name: sorted(sql.replace(",", " ").split()) for name, sql in entries}
            return schema, database.execute("SELECT * FROM alembic_version").fetchall()

    assert contents(ours) == contents(theirs)

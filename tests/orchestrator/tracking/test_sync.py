"""What `sync` sends and says, and the runs of a sweep's folder that was copied."""

import shlex
import shutil
from contextlib import closing
from unittest import mock

import pytest

from orchestrator.cli.app import app
from orchestrator.config.loader import load_config
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.command_lines import PROGRAM
from orchestrator.signals import Signals
from orchestrator.tracking.connection import open_client
from orchestrator.tracking.store import Store
from orchestrator.tracking.writer import Writer
from tests.end_to_end.support import Records
from tests.orchestrator.support import Play, configured, training
from tests.orchestrator.tracking.support import add_empty_store, writer_of

ALL_THERE = "MLflow has all the records"


@pytest.fixture
def loaded(tmp_path, tmp_path_factory, monkeypatch, short_waits):
    monkeypatch.setattr(Signals, "install", lambda signals: None)
    monkeypatch.setattr("orchestrator.tracking.runs.report_html", lambda state, folder: "")
    return configured(add_empty_store(tmp_path, tmp_path_factory), {"style": ["x", "y"]})


def swept(loaded, max_records=None):
    return Play(loaded).run(lambda trial: training([0.1, 0.2]), max_records)


@pytest.fixture
def sync(capfd):
    """Runs the command, and returns its exit status and all that it has printed."""

    def run(*arguments):
        status = app(["sync", *map(str, arguments)], standalone_mode=False) or 0
        return status, " ".join("".join(capfd.readouterr()).split())

    return run


def records_of(play):
    return Records(summarise(play.state, play.folder))


def test_the_printed_command_sends_the_records_from_another_shell(loaded, sync, tmp_path, monkeypatch):
    uri = loaded.config.mlflow.tracking_uri
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    overrides = ["name=a b", f"output_dir={tmp_path}/other", "mlflow.experiment=it's", "search.max_trials=1"]
    play, warnings = swept(load_config(loaded.path, overrides)), []
    with closing(play.ledger), monkeypatch.context() as outage:
        outage.setattr(Store, "experiment", mock.Mock(side_effect=ConnectionError("refused")))
        mlflow = play.loaded.config.mlflow
        writer = Writer(mlflow, play.folder, play.ledger, warnings.append, loaded.path, overrides=overrides)
        assert not writer.finish()
    assert warnings[0].startswith("MLflow is down")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    status, said = sync(loaded.path)
    assert status == 2 and "there is no sweep in" in said and ALL_THERE not in said
    status, said = sync(*shlex.split(warnings[-1].partition(f"{PROGRAM} sync")[2]))
    assert status == 0 and said.startswith(ALL_THERE)
    client = open_client(uri)
    runs = client.search_runs([client.get_experiment_by_name("it's").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 2


def test_sweeps_that_run_or_are_left_out_are_named_and_hold_back_no_other(loaded, sync):
    elsewhere = swept(load_config(loaded.path, ["mlflow.experiment=other"]), max_records=2)
    writer_of(elsewhere).finish()
    running, waiting = swept(loaded, max_records=2), swept(loaded)
    with running.folder.locked():
        status, said = sync(loaded.path)
        assert status == 1 and ALL_THERE not in said
        assert f"{elsewhere.folder.path} is left out" in said and "--set mlflow.experiment" in said
        assert records_of(waiting.resumed()).parent.info.status == "FINISHED"
        shutil.rmtree(elsewhere.folder.path)
        status, said = sync(loaded.path)
        assert status == 75 and f"{running.folder.id} is still running" in said and ALL_THERE not in said
    assert sync(loaded.path)[0] == 0


def test_records_that_mlflow_rejects_are_not_said_to_have_arrived(loaded, sync):
    play = swept(loaded, max_records=2)
    writer_of(play).finish()
    records_of(play).client.delete_run(play.state.trials["001"].run_id)
    status, said = sync(loaded.path)
    assert status == 1 and "MLflow rejected records for the run 001" in said and ALL_THERE not in said
    writer_of(play := swept(loaded, max_records=2)).finish()
    records_of(play).client.delete_run(play.state.run_id)
    assert [sync(loaded.path)[0] for _ in range(2)] == [1, 0]  # It stays RUNNING, and is not sent for ever.


def test_a_copy_that_shares_the_store_gets_runs_of_its_own_and_a_moved_folder_keeps_them(loaded, tmp_path):
    def continued(path, score):
        play = Play(loaded, SweepFolder(path)).run(lambda trial: training([0.1, score]))
        assert writer_of(play).finish()
        return play

    first = swept(loaded, max_records=2)
    writer_of(first).finish()
    moved = shutil.move(first.folder.path, tmp_path / "moved" / first.folder.id)
    copied = shutil.copytree(moved, tmp_path / "copy" / first.folder.id)
    original, copy = continued(moved, 0.3), continued(copied, 0.4)
    assert original.state.run_id == first.state.run_id != copy.state.run_id
    for play, score in ((original, 0.3), (copy, 0.4)):
        records, trials = records_of(play), summarise(play.state, play.folder)["trials"]
        assert (len(records.all), len(records.children)) == (6, 2)
        assert [records.of(trial).data.metrics["score"] for trial in trials] == [score] * 2
        assert [records.history(trial, "eval_quality") for trial in trials] == [
            [(100, 0.1), (200, score)]
        ] * 2


def test_a_backup_leaves_the_runs_of_its_sweep_as_they_ended(loaded, tmp_path):
    first = swept(loaded, max_records=2)
    writer_of(first).finish()
    backup = shutil.copytree(first.folder.path, tmp_path / "backup")
    ended = first.resumed().run(lambda trial: training([0.1, 0.3]))
    assert writer_of(ended).finish()
    shutil.copytree(backup, first.folder.path, dirs_exist_ok=True)
    restored = Play(loaded, first.folder).run(lambda trial: training([0.1, 0.4]))
    assert writer_of(restored).finish()
    for play, score in ((ended, 0.3), (restored, 0.4)):
        assert [run.data.metrics["score"] for run in records_of(play).children.values()] == [score] * 2


def test_a_user_who_logs_to_the_sweeps_run_does_not_make_it_a_backup(loaded):
    first = swept(loaded, max_records=2)
    first.controller.stop("interrupted", "SIGTERM")
    first.controller.close()
    writer_of(first).finish()
    records_of(first).client.set_terminated(first.state.run_id)  # So ends `with mlflow.start_run(run_id)`.
    ended = first.resumed().run(lambda trial: training([0.1, 0.3]))
    assert writer_of(ended).finish()
    assert ended.state.run_id == first.state.run_id and len(records_of(ended).all) == 3


@pytest.mark.sqlite_only
@pytest.mark.parametrize("store", ["from before", "from the middle", "missing", "collected"])
def test_a_store_that_is_restored_in_place_gets_the_ended_sweeps_again(loaded, sync, store):
    database, files = (loaded.config.output_dir / name for name in ("mlflow.db", "mlflow-artifacts"))
    older = {"from before": database.read_bytes()}
    writer_of(play := swept(loaded, max_records=2)).finish()
    older["from the middle"] = database.read_bytes()
    plays = [play.resumed().run(lambda trial: training([0.1, 0.2]))]
    if store == "missing":  # The second sweep finds the database that the first has made.
        plays.append(swept(loaded))
    assert all(writer_of(each).finish() for each in plays)
    uri, run_ids = loaded.config.mlflow.tracking_uri, [each.state.run_id for each in plays]
    open_client(uri)._tracking_client.store.engine.dispose()  # A command would start in a new process.
    database.write_bytes(older.get(store, older["from before"]))
    if store in ("missing", "collected"):  # `mlflow gc` deletes the files of a run too.
        shutil.rmtree(files)
    if store == "missing":
        database.unlink()
    assert sync(loaded.path)[0] == 0
    if store == "collected":
        assert [read_state(each.folder.ledger).run_id for each in plays] == run_ids
        assert plays[0].resumed().state.run_id is None  # A sweep that goes on needs its runs.
    else:
        client = open_client(uri)
        runs = client.search_runs([client.get_experiment_by_name("x").experiment_id])
        assert [run.info.status for run in runs] == ["FINISHED"] * 3 * len(plays)

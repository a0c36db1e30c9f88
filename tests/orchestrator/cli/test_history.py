"""`history`, and `--sweep` on the commands that read only ledgers."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator import ConfigError, load_sweep
from orchestrator.api.lookup import find_sweep, sweeps_of
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.sweep_list import sweep_row
from tests.orchestrator.cli.one_process import run_all
from tests.orchestrator.support import Play, configured, training
from tests.support import STORED
from trials.errors import InputError
from trials.records import DeviceUsed


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    loaded = configured(folder, {"x": [0.4, 0.6]})
    root = loaded.config.output_dir / "x"
    released = shutil.copytree(next(STORED.glob("format-1/banking/*")), root / "20200101-000000")
    first, *rest = (released / "ledger.jsonl").read_text().splitlines(keepends=True)
    first = json.dumps(json.loads(first) | {"time": 1577836801.0})  # The ledger's time orders the sweeps.
    (released / "ledger.jsonl").write_text("".join([first, "\n", *rest]))
    for name, text in {"20200102-000000": "not JSON\n", "20200103-000000": '{"half": "a line'}.items():
        (root / name).mkdir()
        (root / name / "ledger.jsonl").write_text(text)

    shutil.copytree(released, root / "20200104-000000", ignore=shutil.ignore_patterns("ledger.jsonl"))

    def records_of(trial):
        return [DeviceUsed(900, None), *training([trial.params["x"]])]

    ended, killed = Play(loaded).run(records_of), Play(loaded).run(records_of, max_records=5)
    running = Play(loaded)
    with running.folder.locked():
        folders = {"ended": ended.folder, "killed": killed.folder, "running": running.folder}
        yield SimpleNamespace(loaded=loaded, released=SweepFolder(released), **folders)


@pytest.fixture(scope="module")
def ran(sweeps, tmp_path_factory):
    config, ended, killed = str(sweeps.loaded.path), sweeps.ended, sweeps.killed
    commands = {
        "json": ["history", config, "--json"],
        "table": ["history", config],
        "none": ["history", config, "--json", "--set", "name=other"],
        "status": ["status", config, "--json", "--sweep", ended.id],
        "damaged": ["report", config, "--sweep", ended.id, "--sweep", "20200104-000000"],
        "wrong id": ["ui", config, "--sweep", "1999"],
        "report": ["report", config, "--sweep", ended.id, "--sweep", ended.path.name],
        "comparison": ["report", config, "--sweep", ended.id, "--sweep", killed.id],
    }
    return dict(zip(commands, run_all(commands.values(), tmp_path_factory.mktemp("results")), strict=True))


def test_history_lists_every_kind_of_sweep_newest_first(ran, sweeps):
    rows, stored = json.loads(ran["json"].out)["sweeps"], json.loads(sweeps.released.summary.read_text())
    assert [[row[key] for key in ("id", "status", "winner", "score", "device_hours")] for row in rows] == [
        [sweeps.running.id, "running", None, None, 0],
        [sweeps.killed.id, "interrupted", "001", 0.4, 0.25],
        [sweeps.ended.id, "completed", "002", 0.6, 0.5],
        ["x/20200104-000000", "unreadable", None, None, None],
        ["x/20200102-000000", "unreadable", None, None, None],
        [sweeps.released.id, "completed", "001", stored["best"]["score"], None],
    ]
    assert ran["json"].status == 0 and len({tuple(row) for row in rows}) == 1
    assert json.loads(ran["none"].out) == {"name": "other", "sweeps": []}


def test_the_table_has_a_line_for_each_sweep_and_says_what_cannot_be_read(ran, sweeps):
    lines = ran["table"].out.splitlines()
    assert lines[0].split() == [
        "id",
        "status",
        "trials",
        "winner",
        "metric",
        "score",
        "device-hours",
        "parameters",
    ]
    assert lines[3].split() == [sweeps.ended.id, "completed", "2", "002", "quality", "0.6", "0.5", "x=0.6"]
    assert lines[-1].startswith("x/20200102-000000: ") and "ledger.jsonl:1: this line is damaged" in lines[-1]


def test_history_imports_nothing_heavy(ran):
    assert not set(ran["table"].imported) & {"torch", "transformers", "ray", "mlflow", "optuna", "pandas"}


def test_a_ledger_that_lacks_a_line_or_may_not_be_opened_is_listed_as_unreadable(tmp_path, monkeypatch):
    play = Play(configured(tmp_path, {})).run(lambda trial: training([0.5]))
    first, _, *rest = play.folder.ledger.read_text().splitlines(keepends=True)
    play.folder.ledger.write_text("".join([first, *rest]))
    assert "ledger.jsonl:2: this line is damaged" in sweep_row(play.folder)["reason"]

    def refuse(path, *_):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patches:
        patches.setattr(Path, "open", refuse)  # File modes do not bind root.
        (row,) = map(sweep_row, sweeps_of(play.loaded))
    assert row["status"] == "unreadable" and "Permission denied" in row["reason"]


def test_status_and_report_take_an_older_sweep_and_report_compares_several(ran, sweeps):
    assert json.loads(ran["status"].out)["directory"] == str(sweeps.ended.path)
    report, comparison = sweeps.ended.path / "report.html", sweeps.killed.path / "comparison.html"
    assert (ran["report"].out, ran["comparison"].out) == (f"{report}\n", f"{comparison}\n")
    assert f"Sweeps {sweeps.ended.id}, {sweeps.killed.id}" in comparison.read_text()


def test_a_wrong_id_gets_the_right_ones(ran, sweeps):
    assert (ran["wrong id"].status, ran["wrong id"].out) == (2, "")
    assert all(each.id in ran["wrong id"].err for each in (sweeps.running, sweeps.ended, sweeps.released))


def test_a_damaged_sweep_is_named_with_the_fix(ran):
    assert ran["damaged"].status == 2 and "20200104-000000/ledger.jsonl is missing" in ran["damaged"].err


def test_load_sweep_takes_the_listed_ids_and_its_commands_open_the_same_sweep(ran, sweeps):
    config = sweeps.loaded.path
    for row in json.loads(ran["json"].out)["sweeps"]:
        if row["status"] == "unreadable":
            with pytest.raises(ConfigError, match=re.escape(row["reason"])):
                load_sweep(config, sweep=row["id"])
            continue
        sweep = load_sweep(config, sweep=row["id"])
        assert (sweep.id, sweep.best and sweep.best.score) == (row["id"], row["score"])
        which = "" if sweep.id == sweeps.running.id else f" --sweep {sweep.id}"
        assert f"orchestrator report {config}{which}\n" in str(sweep)
    assert f"orchestrator ui {config} --sweep {sweeps.ended.id}\n" in ran["status"].err
    assert str(load_sweep(config, sweeps.killed.id)).endswith("this one has later ones")
    with pytest.raises(ConfigError, match="Give the config"):
        load_sweep(sweeps.ended.path, sweep=sweeps.killed.id)


def test_an_id_is_never_a_path(sweeps):
    other = shutil.copytree(sweeps.ended.path, sweeps.ended.output_dir / "y" / "1")
    for sweep_id in ("y/1", "../y/1", "x/../y/1", str(other), "", ".", "*"):
        with pytest.raises(InputError, match="there is no sweep"):
            find_sweep(sweeps.loaded, sweep_id)

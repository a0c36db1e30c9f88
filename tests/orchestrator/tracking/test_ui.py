"""The `ui` command on a real store, and what it serves of a sweep."""

import json
import os
import re
import signal
import socket
import sys
import urllib.error
import urllib.request
from dataclasses import replace
from urllib.parse import urlsplit

import psutil
import pytest

from orchestrator.ledger.events import SweepLinked
from orchestrator.ledger.summary import summarise
from orchestrator.report.final_summary import closing_lines
from orchestrator.tracking.addresses import Addresses, CannotShow
from orchestrator.tracking.connection import open_client
from orchestrator.tracking.saved_view import MAX_VIEWS, save_view, saved_view, stored_views
from orchestrator.tracking.store import Store
from tests.end_to_end.support import Run, is_listening, kill_tree
from tests.orchestrator.report.support import browser_page
from tests.orchestrator.support import Play, collapse, configured, progress, training
from tests.orchestrator.tracking.support import add_empty_store, writer_of

# Trial 004 has the lowest error, and trial 002 the lowest mean over two seeds.
ERRORS = {"002": 0.2, "003": 0.5, "004": 0.1, "005": 0.6, "006": 0.45, "007": 0.3}
BY_SCORE = ["004 x=4", "002 x=2", "007 x=2 seed=43", "006 x=4 seed=43", "003 x=3", "005 x=5", "001 x=1"]


def curves(score):
    started, *rest = training([score, score])
    return [started, progress(50, train_loss=2.0), progress(60, train_loss=1.0), *rest]


def deliver_as_released(play):
    """The release wrote no marks, and no view of the sweep's own."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("orchestrator.tracking.runs.save_view", lambda *_: None)
        patches.setattr("orchestrator.tracking.run_updates._WINNER_TAGS", {})
        assert writer_of(play).finish()


def address_in_closing_lines(play, server):
    summary = summarise(play.state, play.folder)
    summary["mlflow"]["tracking_uri"] = server
    return closing_lines(summary)[-1].removeprefix("MLflow:").strip()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_empty_store(tmp_path_factory.mktemp("ui"), tmp_path_factory)


@pytest.fixture(scope="module")
def older(folder):
    metric, search = {"name": "quality", "goal": "minimize"}, {"finalists": 2, "finalist_seeds": 2}
    play = Play(configured(folder, {"x": [1, 2, 3, 4, 5]}, metric=metric, search=search, scheduler="none"))
    play.run(lambda trial: curves(ERRORS[trial.id]) if trial.id in ERRORS else collapse())
    deliver_as_released(play)
    return play


@pytest.fixture(scope="module")
def running(folder, older):
    play = Play(configured(folder, {"y": [0.3, 0.7, 0.9]}))
    play.run(lambda trial: training([trial.params["y"]]), max_records=10)
    deliver_as_released(play)
    with play.folder.locked():
        yield play


@pytest.fixture(scope="module")
def play(folder, running):
    """The latest of three sweeps in one experiment."""
    play = Play(configured(folder, {"x": [0, 0.4, 0.6]}))
    play.run(lambda trial: training([trial.params["x"]]) if trial.params["x"] else collapse())
    assert writer_of(play).finish()
    return play


@pytest.fixture
def ui(tmp_path):
    runs = []

    def start(config, *arguments):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("MLFLOW_")}
        command = [sys.executable, "-m", "orchestrator", "ui", str(config), *map(str, arguments)]
        runs.append(Run(command, tmp_path, environment))
        return runs[-1]

    yield start
    for run in runs:
        kill_tree(run.process)


def fetch(port, path, body=None, **headers):
    headers["Content-Type"] = "application/json"
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode(), headers
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read().decode()


def test_it_serves_the_sweep_on_loopback_until_sigterm(play, ui, tmp_path):
    run = ui(play.loaded.path, "--port", 0)
    run.wait_for(lambda: run.out.endswith("\n"), "the address")
    url = urlsplit(run.out.strip())
    assert url.fragment.startswith(f"/experiments/{play.state.experiment_id}/runs")
    assert url.fragment.endswith(f"&viewStateShareKey=sweep-{play.state.run_id}")
    assert "<title>MLflow</title>" in fetch(url.port, "")
    search = {"experiment_ids": [play.state.experiment_id], "filter": "metrics.settled_batch_size < 4"}
    found = json.loads(fetch(url.port, "ajax-api/2.0/mlflow/runs/search", search))["runs"]
    assert [each["info"]["run_name"] for each in found] == ["001 x=0", "001 x=1"]
    assert "trial 003" in fetch(url.port, f"get-artifact?run_uuid={play.state.run_id}&path=report.html")
    assert json.loads(fetch(url.port, "ajax-api/3.0/mlflow/ui-telemetry"))["disable_ui_telemetry"]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        fetch(url.port, "", Host="other.example")
    process = psutil.Process(run.process.pid)
    assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"} and not process.children()

    run.process.send_signal(signal.SIGTERM)
    assert run.ends_with(0).err == "MLflow is at this address, until you press Ctrl-C:\n"
    assert not is_listening(url.port) and {path.suffix for path in tmp_path.iterdir()} == {".out", ".err"}


def test_the_address_opens_on_the_sorted_trials_the_winner_and_the_charts_until_ctrl_c(older, play, ui):
    def expect_rows(*names):
        for place, name in enumerate(names):
            page.locator(f".ag-row[row-index='{place}']").get_by_text(name, exact=True).wait_for()
        page.get_by_text(f"{len(names)} matching runs").wait_for()

    def stored_runs():
        client = open_client(play.loaded.config.mlflow.tracking_uri)
        return [each.to_dictionary() for each in client.search_runs([older.state.experiment_id])]

    before, hosts = stored_runs(), set()
    run = ui(play.loaded.path, "--port", 0, "--sweep", older.folder.id)
    with browser_page(viewport={"width": 2400, "height": 1200}) as page:
        run.wait_for(lambda: run.out.endswith("\n"), "the address")
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.goto(run.out.strip())
        expect_rows(*BY_SCORE)
        page.get_by_text("★ Winner: trial 002, by mean").wait_for()
        page.get_by_text("Seed reruns: 006, 007").wait_for()
        bars = "String(document.querySelector('.js-plotly-plot')?.data?.[0]?.x.toReversed())"
        page.wait_for_function(f"{bars} == '0.1,0.2,0.3,0.45,0.5,0.6'")
        for metric in ("eval_quality", "train_loss"):
            card = page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text=metric)
            card.locator(".scatterlayer .point").nth(11).wait_for()
        page.locator(".parcoords .dimension").filter(has_text="score").wait_for()
        assert page.get_by_text("No charts").count() == 0

        page.locator("label:has(input[value=TABLE])").click()
        headings = page.get_by_role("columnheader")
        headings.get_by_text("outcome_order").click()
        page.locator(".ag-row[row-index='0']").get_by_text("001 x=1").wait_for()
        wanted = {"score", "mean_score", "test_quality", "settled_batch_size", "x", "outcome", "repeat_of"}
        assert wanted <= set(map(str.strip, headings.all_inner_texts()))

        # The same process now stands in for a tracking server.
        server = run.out.partition("/#")[0]
        mlflow = play.loaded.config.mlflow.model_copy(update={"tracking_uri": server})
        address = Addresses(mlflow, server, pytest.fail).of_sweep(play.folder)
        page.goto(address.replace("=CHART", "=TABLE"))
        expect_rows("003 x=0.6", "002 x=0.4", "001 x=0")
        page.locator(".ag-row[row-index='0'] [col-id*=winner]").get_by_text("true").wait_for()
        page.goto(address_in_closing_lines(older, server).replace("=CHART", "=TABLE"))
        expect_rows(*BY_SCORE)
        run.press_ctrl_c()
        assert "Traceback" not in run.ends_with(0).err and "warning" not in run.err
    assert hosts <= {"127.0.0.1", None} and stored_runs() == before


def test_the_view_names_no_winner_before_the_sweep_has_completed(running):
    def heading(view):
        return json.loads(json.loads(view)["state"])["compareRunSections"][0]["name"]

    mlflow = running.loaded.config.mlflow
    assert "viewStateShareKey" in Addresses(mlflow, "http://ui", pytest.fail).of_sweep(running.folder)
    views = stored_views(Store(mlflow.tracking_uri), running.state.experiment_id)
    assert heading(views[running.state.run_id]) == "The sweep is running"
    interrupted = replace(running.state, status="interrupted")
    assert heading(saved_view(interrupted, "x/1", 0)) == "★ Best so far: trial 002"


def test_the_view_names_keys_as_the_runs_do_and_has_an_axis_for_those_that_every_trial_has(play):
    parameters = {
        "model.rate (%)": {"min": 0, "max": 1, "guess": 0.5},
        "model.twice": {"from": "model.rate (%)", "times": 2},
        "model.rare": {"values": [1], "when": {"model.rate (%)": [1]}},
    }
    state = replace(play.state, config=play.state.config | {"parameters": parameters})
    view = json.loads(json.loads(saved_view(state, "x/1", 0))["state"])
    columns = [each for each in view["selectedColumns"] if each.startswith("params.")]
    assert columns == ["params.`model.rate ___`", "params.`model.twice`", "params.`model.rare`"]
    axes = [chart["selectedParams"] for chart in view["compareRunCharts"] if chart["type"] == "PARALLEL"]
    assert axes == [["model.rate ___"]]


def test_old_sweeps_views_make_room_for_those_of_users(play):
    store, tag = Store(play.loaded.config.mlflow.tracking_uri), "mlflow.sharedViewState.{}".format
    store.set_experiment_tag("0", tag("mine"), json.dumps({"createdAt": 0}))
    for night in [*range(MAX_VIEWS + 2), 0]:  # At last the oldest sweep is opened again.
        save_view(store, "0", str(night), saved_view(play.state, "x/1", night))
    kept = ["mine", *(f"sweep-{night}" for night in (0, *range(3, MAX_VIEWS + 2)))]
    assert store.experiment_tags("0").keys() == set(map(tag, kept))


def test_a_store_that_may_only_be_read_still_shows_the_trials(play, older, monkeypatch):
    def refuse(*_):
        raise PermissionError("read only")

    warnings = []
    addresses = Addresses(play.loaded.config.mlflow, "http://ui", warnings.append)
    monkeypatch.setattr(Store, "set_experiment_tag", refuse)
    assert "viewStateShareKey" in addresses.of_sweep(play.folder) and not warnings
    monkeypatch.setattr(Store, "experiment_tags", lambda *_: {})
    assert addresses.of_sweep(older.folder) == address_in_closing_lines(older, "http://ui")
    assert warnings == ["cannot save the sweep's view, so it has MLflow's default charts: read only"]


def test_a_sweep_whose_runs_are_missing_or_behind_says_so(play, tmp_path):
    warnings, other = [], Play(configured(tmp_path, {}))
    addresses = Addresses(play.loaded.config.mlflow, "http://ui", warnings.append)
    with pytest.raises(CannotShow, match="Send them with `sync`"):
        addresses.of_sweep(other.folder)
    other.ledger.append(SweepLinked("1", "0" * 32))
    with pytest.raises(CannotShow, match=f"They went to sqlite:///{tmp_path}/sweeps/mlflow.db"):
        addresses.of_sweep(other.folder)
    client = open_client(play.loaded.config.mlflow.tracking_uri)
    other.ledger.append(SweepLinked("0", client.create_run("0").info.run_id))
    assert addresses.of_sweep(other.folder).startswith("http://ui/#/experiments/0/")
    assert len(warnings) == 1 and warnings[0].endswith("have not reached MLflow. Send them with `sync`")
    other.folder.ledger.write_text("damaged\n")
    with pytest.raises(CannotShow, match="this line is damaged"):
        addresses.of_sweep(other.folder)


def test_a_busy_port_is_named_with_the_fix(play, ui):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = ui(play.loaded.path, "--port", port).ends_with(2)
    assert run.err.startswith(f"--port: cannot listen on 127.0.0.1:{port}: it is in use. Give another")


def test_without_a_store_none_is_made(ui, tmp_path):
    run = ui(configured(tmp_path, {}).path).ends_with(2)
    assert f"there is no MLflow store at {tmp_path}/sweeps/mlflow.db yet. Run `sweep` first" in run.err
    assert not (tmp_path / "sweeps").exists()


def test_a_server_that_is_down_is_pointed_to_without_its_credentials(ui, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"127.0.0.1:{closed.getsockname()[1]}/mlflow"
        play = Play(configured(tmp_path, {}, mlflow={"tracking_uri": f"http://ada:p@ss@{server}"}))
        play.ledger.append(SweepLinked("7", "a"))
        run = ui(play.loaded.path).ends_with(0)
    assert run.out.startswith(f"http://{server}/#/experiments/7") and "searchFilter" in run.out
    assert "did not answer" in run.err and not re.search("ada|p@ss", run.out + run.err)


def test_a_report_that_cannot_be_built_holds_up_no_record(play, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.tracking.runs.report_html", lambda state, folder: 1 / 0)
    uri = play.loaded.config.mlflow.tracking_uri
    other = Play(configured(tmp_path, {}, name="other", mlflow={"tracking_uri": uri}))
    other.run(lambda trial: training([0.5]))
    assert writer_of(other).finish()
    client = open_client(uri)
    parent = client.get_run(other.state.run_id)
    assert (parent.info.status, parent.data.tags["report"]) == ("FINISHED", "not attached: division by zero")
    assert {each.path for each in client.list_artifacts(other.state.run_id)} == {
        "config.yaml",
        "summary.json",
    }

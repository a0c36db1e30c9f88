"""The `ui` command on a real store, and what it serves of a sweep."""

import json
import os
import signal
import socket
import sys
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest

from orchestrator.ledger.events import SweepLinked
from orchestrator.tracking.connection import open_client
from orchestrator.tracking.saved_view import VIEW_TAG
from tests.end_to_end.support import Run, is_listening, kill_tree
from tests.orchestrator.report.support import browser_page
from tests.orchestrator.support import Play, collapse, configured, training
from tests.orchestrator.tracking.support import add_empty_store, writer_of


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    folder = add_empty_store(tmp_path_factory.mktemp("ui"), tmp_path_factory)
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
    assert url.fragment.endswith("&viewStateShareKey=trials")
    assert "<title>MLflow</title>" in fetch(url.port, "")
    search = {"experiment_ids": [play.state.experiment_id], "filter": "metrics.settled_batch_size < 4"}
    found = json.loads(fetch(url.port, "ajax-api/2.0/mlflow/runs/search", search))["runs"]
    assert [each["info"]["run_name"] for each in found] == ["001 x=0"]
    assert "trial 003" in fetch(url.port, f"get-artifact?run_uuid={play.state.run_id}&path=report.html")
    assert json.loads(fetch(url.port, "ajax-api/3.0/mlflow/ui-telemetry"))["disable_ui_telemetry"]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        fetch(url.port, "", Host="other.example")
    process = psutil.Process(run.process.pid)
    assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"} and not process.children()

    run.process.send_signal(signal.SIGTERM)
    assert run.ends_with(0).err == "MLflow is at this address, until you press Ctrl-C:\n"
    assert not is_listening(url.port) and {path.suffix for path in tmp_path.iterdir()} == {".out", ".err"}


def test_the_address_opens_on_the_nested_trials_with_their_columns_until_ctrl_c(play, ui):
    def wait_for_rows(*starts):
        for place, start in enumerate(starts):
            page.locator(f".ag-row[row-index='{place}'] a").get_by_text(start).wait_for()

    with browser_page(viewport={"width": 2000, "height": 700}) as page:
        run, hosts = ui(play.loaded.path, "--port", 0), set()
        run.wait_for(lambda: run.out.endswith("\n"), "the address")
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.goto(run.out.strip())
        page.locator(".ag-row button").first.click()
        wait_for_rows(play.folder.path.name, "003 x=0.6", "002 x=0.4", "001 x=0")
        headings = page.get_by_role("columnheader")
        assert {"settled_batch_size", "x", "outcome"} <= set(map(str.strip, headings.all_inner_texts()))
        headings.get_by_text("outcome_order").click()
        wait_for_rows("001 x=0", "003 x=0.6")
        run.press_ctrl_c()
        assert "Traceback" not in run.ends_with(0).err
    assert hosts <= {"127.0.0.1", None}


def test_the_saved_view_names_only_what_the_trials_have_logged(play):
    client = open_client(play.loaded.config.mlflow.tracking_uri)
    view = json.loads(json.loads(client.get_experiment(play.state.experiment_id).tags[VIEW_TAG])["state"])
    collapsed, completed = (client.get_run(play.state.trials[each].run_id).data for each in ("001", "002"))
    columns = [column.replace("`", "").split(".", 1) for column in view["selectedColumns"]]
    assert ["params", "x"] in columns and all(key in getattr(completed, kind) for kind, key in columns)
    parallel, scores, _ = view["compareRunCharts"]
    assert parallel["selectedParams"] == ["x"] and scores["metricKey"] in completed.metrics
    assert (completed.metrics["outcome_order"], collapsed.metrics["outcome_order"]) == (0, 2)


def test_a_busy_port_is_named_with_the_fix(play, ui):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = ui(play.loaded.path, "--port", port).ends_with(2)
    assert run.err.startswith(f"--port: cannot listen on 127.0.0.1:{port}: it is in use. Give another")


def test_without_a_store_none_is_made(ui, tmp_path):
    run = ui(configured(tmp_path, {}).path).ends_with(2)
    assert f"there is no MLflow store at {tmp_path}/sweeps/mlflow.db yet. Run `sweep` first" in run.err
    assert not (tmp_path / "sweeps").exists()


def test_a_server_is_pointed_to_without_its_credentials(ui, tmp_path):
    play = Play(configured(tmp_path, {}, mlflow={"tracking_uri": "http://ada:p@ss@127.0.0.1:1/mlflow"}))
    play.ledger.append(SweepLinked("7", "a"))
    run = ui(play.loaded.path).ends_with(0)
    assert run.out.startswith("http://127.0.0.1:1/mlflow/#/experiments/7") and "ada" not in run.out + run.err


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

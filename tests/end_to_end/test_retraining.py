"""Runs `retrain` again and again on a real registry, from a bare environment such as cron's."""

import csv
import json
import random
import runpy
import sys
import urllib.request
from pathlib import Path

from tests import preloaded
from tests.end_to_end.support import REPOSITORY, free_port, is_listening

KILLED_BEFORE_THE_ALIAS_MOVES = (
    sys.executable,
    "-c",
    "import mlflow, os, runpy, sys\n"
    "mlflow.MlflowClient.set_registered_model_alias = lambda *_: os.kill(os.getpid(), 9)\n"
    "sys.argv = sys.argv[3:]\n"
    "runpy.run_module('orchestrator', run_name='__main__')",
)


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((row["text"], row["label"]) for row in rows)])


def test_retraining_runs_a_kill_serving_and_a_rollback(project):
    from mlflow import MlflowClient

    tickets = runpy.run_path(str(REPOSITORY / "configs" / "support_tickets.py"))["load"](rows=1500)
    rows, train = tickets["train"], project.folder / "train.csv"
    test, first_labels = project.folder / "test.csv", ("billing", "delivery")
    project.write(
        task="text-classification",
        model="google/bert_uncased_L-2_H-128_A-2",
        data={"files": {"train": "train.csv", "test": "test.csv"}, "max_length": 32},
        training={"num_train_epochs": 4, "learning_rate": 1e-3},
        parameters={"training.batch_size": [16]},
        retrain={"model": "tickets", "min_improvement": 0.03},
    )
    kept = ("PROJECT_MARK", "RAY_TMPDIR", "CUDA_VISIBLE_DEVICES", "HF_", "OMP_")
    project.environment = {key: value for key, value in project.environment.items() if key.startswith(kept)}
    uri = f"sqlite:///{project.folder}/sweeps/mlflow.db"

    def retrain_run():
        result = project.start("retrain", "--json").ends_with(0).summary
        assert (
            MlflowClient(uri).get_model_version_by_alias("tickets", "champion").version == result["version"]
        )
        return result

    write_rows(train, [row for row in rows[:500] if row["label"] in first_labels])
    write_rows(test, [row for row in tickets["test"] if row["label"] in first_labels])
    preloaded.wait_until_ready()  # The second job must start while the first still runs.
    # This one starts cold, so the next one also shows that another interpreter finds the inputs unchanged.
    running = project.start("retrain", "--json", cold=True)
    running.wait_for(lambda: "Sweep " in running.err, "the sweep")
    originals = {path: path.read_bytes() for path in (train, test)}
    for path in originals:
        write_rows(path, rows[:40])
    assert "another job is working on the model tickets" in project.start("retrain").ends_with(75).err
    first = running.ends_with(0).summary
    assert (first["decision"], first["version"]) == ("promoted", 1)
    assert first["comparison"]["challenger"] == first["sweep"]["best"]["test_metrics"]["accuracy"]
    assert first["comparison"]["rows"] == sum(row["label"] in first_labels for row in tickets["test"]) != 40
    for path, content in originals.items():
        path.write_bytes(content)

    unchanged = retrain_run()
    assert (unchanged["decision"], unchanged["version"], unchanged["sweep"]) == ("skipped", 1, None)

    write_rows(train, rows)  # They have four new labels.
    write_rows(test, tickets["test"])
    project.start("retrain", prefix=KILLED_BEFORE_THE_ALIAS_MOVES).ends_with(-9)
    client = MlflowClient(uri)
    assert client.get_model_version_by_alias("tickets", "champion").version == 1
    better = retrain_run()
    assert (better["decision"], better["version"]) == ("promoted", 2)
    assert better["comparison"]["gain_low"] > 0

    rng = random.Random(0)
    write_rows(train, [row | {"label": rng.choice(rows)["label"]} for row in rows[:500]])
    corrupted = retrain_run()
    assert (corrupted["decision"], corrupted["version"]) == ("kept", 2)
    assert corrupted["comparison"]["champion"] == better["comparison"]["challenger"]

    assert len(list((project.folder / "sweeps" / "x").glob("2*"))) == 3
    assert len(client.search_model_versions("name='tickets'")) == 2
    version = client.get_model_version("tickets", "2")
    assert version.run_id == better["sweep"]["trials"][0]["run_id"]
    assert (
        json.loads(version.tags["retrain.data_fingerprint"])
        == (client.get_run(version.run_id).data.tags["data_fingerprint"])
    )

    port, tools = free_port(), f"{Path(sys.executable).parent}:/usr/bin:/bin"
    serve = [sys.executable, "-m", "mlflow", "models", "serve", "--env-manager", "local", "-p", str(port)]
    server = project.start_program(
        [*serve, "-m", "models:/tickets@champion"],
        **{"MLFLOW_TRACKING_URI": uri, "MLFLOW_DISABLE_TELEMETRY": "true", "PATH": tools},
    )
    server.wait_for(lambda: is_listening(port), "the model's server")
    texts = ["my invoice is wrong", "my flight is missing"]
    for body in ({"inputs": texts}, {"dataframe_records": [{"text": text} for text in texts]}):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as answer:
            assert [each["label"] for each in json.load(answer)["predictions"]] == ["billing", "travel"]

    assert project.start("rollback", "--json").ends_with(0).summary["version"] == 1
    experiment = client.get_experiment_by_name("x decisions").experiment_id
    decisions = client.search_runs([experiment], order_by=["attributes.start_time"])
    said = [run.data.tags["decision"] for run in decisions]
    assert said == ["promoted", "skipped", "promoted", "kept", "rolled_back"]
    assert decisions[3].data.tags["decision_reason"] == corrupted["reason"]
    assert decisions[3].data.metrics["gain"] == corrupted["comparison"]["gain"]

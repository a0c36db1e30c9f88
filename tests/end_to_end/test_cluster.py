"""Runs sweeps and the self-test on a real cluster whose worker nodes cannot see the head node's folder."""

import contextlib
import json
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from orchestrator.tracking.connection import open_client
from tests.end_to_end.cluster import ACTOR_TITLES, PRELOADED_MODULE, RAY, S3_ENVIRONMENT, Cluster, bucket
from tests.end_to_end.support import Records, by, needs_isolation, wait_for
from tests.orchestrator.notifying.support import opened_inbox
from tests.orchestrator.tracking.support import add_empty_store

pytestmark = needs_isolation


@pytest.fixture(scope="module")
def cluster(shared_project, tmp_path_factory):
    add_empty_store(shared_project.folder, tmp_path_factory)
    root = shared_project.root
    with contextlib.closing(
        Cluster(root, root / "head", shared_project.environment | S3_ENVIRONMENT)
    ) as cluster:
        yield cluster.start()


@pytest.fixture
def project(shared_project, cluster):
    shared_project.environment = cluster.environment
    for sign in shared_project.signs.iterdir():
        sign.unlink()
    return shared_project


def test_what_can_never_run_is_refused_before_any_trial(project, cluster):
    project.write_scripted({}, name="refused")
    attached = ("--set", f"ray.address={cluster.address}")
    runs = {
        "the storage is not shared": project.start("sweep"),  # It finds the cluster on this node by itself.
        "no node has 1 CPU and 1 GPU (H100)": project.start(
            "sweep", *attached, "--set", "resources.accelerator=H100"
        ),
        "refused the token": project.start("sweep", *attached, RAY_AUTH_TOKEN="another"),
    }
    for message, run in runs.items():
        assert message in run.ends_with(2).err
        assert "Traceback" not in run.err
    assert not list((project.folder / "sweeps" / "refused").iterdir())


def test_the_selftest_tests_the_nodes_with_gpus_and_not_the_head(project, cluster):
    # The nodes cannot see the folder `head`, where both of the places for the sweeps' files lie.
    folder = project.root / "head" / "selftest"
    folder.mkdir()
    command = ["env", "-C", folder, sys.executable, "-m", "orchestrator", "selftest", "--json"]
    rows = project.start_program(command, TMPDIR=str(folder)).ends_with(0).summary["rows"]
    nodes = [row["machine"] for row in rows if row["check"] == "driver and torch"]
    assert len(set(nodes)) == 2 and all(each.startswith(f"{platform.node()}/") for each in nodes)
    assert [row["machine"] for row in rows if row["check"] == "one seed, one result"] == nodes
    assert {row["machine"] for row in rows} == {*nodes, f"cluster {cluster.address}"}
    assert all(row["status"] == "skipped" and "every node mounts" in row["detail"] for row in rows[-4:])
    assert not list(folder.iterdir()) and not list(project.root.glob("tmp-*/selftest*"))


def test_a_submitted_job_ships_code_and_data_through_a_bucket_and_outlives_a_node(project, cluster):
    (project.folder / "beside.txt").write_text("shipped")
    (project.folder / ".gitignore").write_text("*.txt\n")
    (project.root / "head" / "note.txt").write_text("shipped")
    (project.signs / "hold-fine-2").touch()
    with bucket() as (uri, stored):
        project.write_scripted(
            {"twin": [1, 2]},
            name="submitted",
            data={"files": {"note": "../note.txt"}},
            storage=uri,
            keep_models=1,
            recovery={"checkpoint_seconds": 1},
        )
        job = [sys.executable, "-m", "orchestrator", "sweep", str(project.config)]
        dashboard = f"http://127.0.0.1:{cluster.dashboard_port}"
        run = project.start_program(
            [RAY, "job", "submit", "--address", dashboard, "--working-dir", str(project.signs), "--", *job]
        )
        held = project.signs / "held-fine-2"
        run.wait_for(held.exists, "the trial that is held")
        run.wait_for(lambda: any("002/checkpoint" in key for key in stored()), "a checkpoint in the bucket")
        node = wait_for(held.read_text, "the name of its node")
        running = cluster.trial_processes()  # The check for leaks knows them by these names.
        assert any(PRELOADED_MODULE in line for line in running)
        assert any(line.startswith(ACTOR_TITLES) for line in running)
        for edited in ("beside.txt", "../note.txt", "scripted.py"):  # The restart must not see this.
            (project.folder / edited).write_text("edited")
        cluster.lose(node)
        (project.signs / "hold-fine-2").unlink()
        cluster.add(node)
        run.ends_with(0)
        cluster.wait_until_up(node)
        left = {key.rpartition("/trials/")[2] for key in stored()}

    summary = json.loads(next(project.folder.glob("sweeps/submitted/*/summary.json")).read_text())
    undisturbed, moved = summary["trials"]
    assert (moved["outcome"], moved["restarts"], moved["score"]) == ("completed", 1, undisturbed["score"])
    assert "trial 002: it goes on from its checkpoint" in run.out
    assert left == {"001/model.tar", "001/trial.log.tar", "002/trial.log.tar"}
    assert Path(summary["best"]["model_dir"], "model.safetensors").exists()
    assert summary["best"]["test_metrics"]["recall@10"] > 0.5
    assert len(Records(summary).children) == 2


def test_a_collapsed_trial_moves_up_a_tier_and_two_workers_equal_one(project, cluster):
    shared = project.root / "shared"
    common = {"model": {"signs": str(project.signs), "dropout": 0}, "storage": str(shared)}
    tiers = [{"gpus": 1, "accelerator": "A100", "memory_limit": "200MB"}]
    project.write_scripted(
        {"behaviour": ["fine", "needs_memory", "collapses"]},
        name="tiers",
        training={"batch_size": 16, "max_steps": 20, "optim": "sgd", "learning_rate": 0.3},
        memory={"limit": "10MB", "min_batch_size": 4},
        resources={"gpus": 0.5, "accelerator": "T4", "tiers": tiers},
        **common,
    )
    run = project.start("sweep", "--json", RAY_ADDRESS=cluster.address).ends_with(0)
    alone = by(run.summary, "behaviour")
    assert {name: (trial["outcome"], trial["tier"]) for name, trial in alone.items()} == {
        "fine": ("completed", 0),
        "needs_memory": ("completed", 1),
        "collapses": ("collapsed", 1),
    }
    assert Path(run.summary["best"]["model_dir"]).is_relative_to(project.folder)
    assert Path(run.summary["best"]["model_dir"], "model.safetensors").exists()

    project.write_scripted(
        {"behaviour": ["collapses", "tight_on_one_node", "raises", "killed_once"]},
        name="workers",
        training={"batch_size": 16, "max_steps": 20, "optim": "sgd", "learning_rate": 0.3},
        memory={"min_batch_size": 4},
        resources={"workers": 2},
        **common,
    )
    together = by(project.start("sweep", "--json").ends_with(0).summary, "behaviour")
    assert [trial["outcome"] for trial in together.values()] == [
        "collapsed",
        "completed",
        "failed",
        "completed",
    ]
    assert "a bug in the script" in together["raises"]["reason"]
    assert (together["tight_on_one_node"]["settled_batch_size"], together["killed_once"]["restarts"]) == (
        4,
        1,
    )
    for name in ("tight_on_one_node", "killed_once"):
        assert together[name]["score"] == pytest.approx(alone["fine"]["score"], abs=1e-5)
        assert together[name]["examples_seen"] == alone["fine"]["examples_seen"]
    assert wait_for(lambda: not cluster.trial_processes(), "the workers to be freed")


ASK_FOR_THE_GPUS = """
import json
from orchestrator.cluster import connection
connection.ANSWER_SECONDS = 300
with connection.connected("auto") as cluster:
    workers = [key for key, node in cluster.nodes().items() if node.get("GPU")]
    print(json.dumps([sorted(cluster.gpu_kinds(workers)), cluster.on_demand]))
"""


def test_each_node_says_which_gpus_it_has(project, cluster):
    gpus = {"small": "NVIDIA A100, 40960 MiB", "large": "NVIDIA A100, 81920 MiB"}
    with contextlib.ExitStack() as stack:
        for name, gpu in gpus.items():
            cluster.programs(name).mkdir()
            stack.callback(shutil.rmtree, cluster.programs(name))
            (cluster.programs(name) / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpu}, Disabled'\n")
            (cluster.programs(name) / "nvidia-smi").chmod(0o755)
        run = project.start_program([sys.executable, "-c", ASK_FOR_THE_GPUS]).ends_with(0)
    assert run.summary == [list(gpus.values()), []]


def test_retrain_scores_on_the_cluster_that_the_environment_names_and_sends_one_message(project, cluster):
    rows = [{"text": f"word {number}", "label": "ab"[number % 2]} for number in range(60)]
    (project.folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    # Embedded Ray has no such GPU, and in another RAY_TMPDIR the cluster is not found without its address.
    with opened_inbox() as inbox, tempfile.TemporaryDirectory(prefix="ray") as elsewhere:
        project.write(
            name="retrained",
            task="text-classification",
            model="google/bert_uncased_L-2_H-128_A-2",
            data={"files": "rows.jsonl", "max_length": 8},
            training={"max_steps": 1},
            parameters={},
            resources={"accelerator": "A100"},
            storage=str(project.root / "shared"),
            notify=[inbox.url],
        )
        run = project.start("retrain", "--json", RAY_ADDRESS=cluster.address, RAY_TMPDIR=elsewhere)
        result = run.ends_with(0).summary
    assert "Scoring the challenger" in run.err
    assert result["comparison"]["challenger"] == result["sweep"]["best"]["test_metrics"]["accuracy"]
    [message] = inbox.messages
    assert (message["type"], message["title"]) == ("success", "Retraining retrained promoted")
    assert "Model: models:/retrained@champion is version 1\nBest: trial 001, accuracy" in message["message"]
    check_a_rollback_loads_on_the_winners_node(project, cluster, result["sweep"]["mlflow"]["tracking_uri"])


def check_a_rollback_loads_on_the_winners_node(project, cluster, uri):
    client = open_client(uri)
    source = client.get_model_version("retrained", "1").source
    client.create_model_version("retrained", source, tags={"retrain.previous_version": "1"})
    client.set_registered_model_alias("retrained", "champion", "2")
    with Path(source.removeprefix("file://"), "served_model.py").open("a") as script:
        script.write(
            f"import os\nopen(f'{project.signs}/on-{{os.environ.get(\"NODE_NAME\")}}', 'w').close()\n"
        )
    options = ["--json", "--set", "notify=[]", "--set", f"ray.address={cluster.address}"]
    timed_out = project.start("rollback", *options, "--set", "recovery.stall_seconds=0.01").ends_with(1)
    assert "stays on version 2: version 1 could not be checked" in timed_out.err
    assert project.start("rollback", *options).ends_with(0).summary["version"] == 1
    assert [sign.name for sign in project.signs.glob("on-*")] == ["on-large"]
    assert not list(project.root.glob("tmp-*/package-*")) and not list(project.root.glob("mlflow.db"))


PLAIN_SCRIPT = """
import argparse
from pathlib import Path
from transformers import Trainer, TrainingArguments, set_seed
import scripted

parser = argparse.ArgumentParser()
for name in ("--note", "--version"):
    parser.add_argument(name)
args = parser.parse_args()
assert (args.version, Path(__file__).with_name("own.txt").read_text()) == ("1.10", "shipped")
set_seed(0)
parts = scripted.build({"data.files.note": args.note, "model.signs": "."})
test = parts.pop("test_dataset")
trainer = Trainer(args=TrainingArguments("out", max_steps=20, optim="sgd", learning_rate=0.3), **parts)
trainer.train()
trainer.evaluate(test)
"""


def test_a_script_and_its_files_reach_two_workers_that_cannot_see_them(project, cluster):
    code, note = project.root / "head" / "my code", project.root / "head" / "note.txt"
    code.mkdir()
    shutil.copy(Path(__file__).with_name("scripted.py"), code)
    (code / "train.py").write_text(PLAIN_SCRIPT)
    for path in (note, code / "own.txt", project.folder / "beside.txt"):
        path.write_text("shipped")
    project.write(
        name="script",
        task="../my code/train.py",
        script={"args": ["--note", str(note), "--version", "1.1"]},
        parameters={"script.args.version": ["1.10"]},
        metric={"name": "recall@10", "goal": "maximize"},
        resources={"workers": 2},
        storage=str(project.root / "shared"),
    )
    run = project.start("sweep", "--json").ends_with(0)
    [trial] = run.summary["trials"]
    assert (trial["outcome"], trial["batch_size"], trial["settled_batch_size"]) == ("completed", 8, 4)
    assert run.summary["best"]["test_metrics"]["recall@10"] > 0.5
    assert Records(run.summary).of(trial).data.params["script.args.version"] == "1.10"
    assert "is ignored" not in run.err  # accelerate clears the environment for a moment.


HOLD_THE_SMALL_NODES_CPUS = """
import ray, time
ray.init("auto")
ray.get(ray.util.placement_group([{"CPU": 2, "accelerator_type:T4": 0.001}]).ready())
print("held", flush=True)
time.sleep(1000)
"""


def test_shared_gpus_serve_a_higher_tier_and_a_trial_leaves_a_node_that_is_lost_before_it_began(
    project, cluster
):
    other_job = project.start_program([sys.executable, "-c", HOLD_THE_SMALL_NODES_CPUS])
    other_job.wait_for(lambda: "held" in other_job.out, "the other job")
    project.write_scripted(
        {"behaviour": ["fine", "needs_memory", "climbs"]},
        name="auto",
        storage=str(project.root / "shared"),
        memory={"limit": "10MB", "min_batch_size": 4},
        resources={"gpus": "auto", "tiers": [{"accelerator": "A100", "memory_limit": "200MB"}]},
    )
    run = project.start("sweep", "--json")
    logs = project.root / "shared"
    run.wait_for(lambda: len(list(logs.glob("auto/*/trials/*/model"))) > 0, "a trial on the large node")
    cluster.lose("small")
    trials = by(run.ends_with(0).summary, "behaviour")
    assert [trial["outcome"] for trial in trials.values()] == ["completed"] * 3
    assert sum(trial["restarts"] for trial in trials.values()) == 1
    assert trials["needs_memory"]["tier"] == 1
    assert "its node was lost before it began" in run.err

"""Sweeps BERT-Tiny on files, with and without a memory limit."""

import csv
import re
import runpy
import sys

import pytest

from tests.end_to_end.support import REPOSITORY, Records

IN_A_TERMINAL = (
    sys.executable,
    "-c",
    """
import contextlib, os, pty, runpy, sys
pid, terminal = pty.fork()
if pid == 0:
    sys.argv = sys.argv[3:]
    runpy.run_module("orchestrator", run_name="__main__")
else:
    with contextlib.suppress(OSError):  # Linux raises once the terminal has closed.
        while shown := os.read(terminal, 65536):
            os.write(1, shown)
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
""",
)


@pytest.fixture(scope="module")
def tickets():
    made = runpy.run_path(str(REPOSITORY / "configs" / "support_tickets.py"))["load"](rows=600)
    return {"train": made["train"], "validation": made["validation"][:100], "test": made["test"][:50]}


@pytest.fixture(scope="module")
def ample(shared_project, tickets):
    for name, rows in tickets.items():
        with (shared_project.folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "queue"), *(row.values() for row in rows)])
    shared_project.write(
        task="text-classification",
        model={
            "name": "google/bert_uncased_L-2_H-128_A-2",
            "config": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
        },
        data={
            "files": {name: f"{name}.csv" for name in tickets},
            "columns": {"label": "queue"},
            "max_length": 64,
        },
        training={"num_train_epochs": 2},
        parameters={"training.learning_rate": [2e-3, 1e-3], "training.batch_size": [24, 48]},
        metric="loss",
    )
    return shared_project.start("sweep", "--json").ends_with(0).summary


@pytest.fixture(scope="module")
def shown(shared_project, ample):
    options = ("--set", "memory.limit=90MB")
    terminal = {"TERM": "xterm", "COLUMNS": "120", "LINES": "30"}
    return shared_project.start("sweep", *options, prefix=IN_A_TERMINAL, **terminal).ends_with(0).out


@pytest.fixture(scope="module")
def limited(shared_project, shown):
    return shared_project.start("status", "--json").ends_with(0).summary


def test_a_memory_limit_changes_no_score_and_no_winner(ample, limited):
    assert limited["directory"] != ample["directory"]
    for whole, split in zip(ample["trials"], limited["trials"], strict=True):
        assert split["settled_batch_size"] < split["batch_size"] == whole["settled_batch_size"]
        assert split["optimizer_steps"] == whole["optimizer_steps"]
        assert split["score"] == pytest.approx(whole["score"], abs=1e-3)
    assert limited["best"]["params"] == ample["best"]["params"]
    assert len({round(trial["score"], 2) for trial in ample["trials"]}) == 4


def test_the_winner_loads_in_a_pipeline_and_gives_its_test_score(ample, tickets):
    from transformers import pipeline

    classify = pipeline("text-classification", ample["best"]["model_dir"], device="cpu")
    answers = classify([row["text"] for row in tickets["test"]], truncation=True, max_length=64)
    right = [answer["label"] == row["label"] for answer, row in zip(answers, tickets["test"], strict=True)]
    assert sum(right) / len(right) == ample["best"]["test_metrics"]["accuracy"] > 0.3


def test_sweeps_share_an_experiment_and_a_data_fingerprint(ample, limited):
    first, second = Records(ample), Records(limited)
    assert len(second.all) == 10
    assert len({run.data.tags["data_fingerprint"] for run in second.all}) == 1
    logged = first.of(ample["trials"][0]).data
    assert (logged.params["training.batch_size"], logged.params["data.max_length"]) == ("24", "64")


def test_a_terminal_gets_a_live_table_and_the_closing_lines(shown):
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", shown)
    assert re.search(r"trial +progress +loss +batch +settled +state +parameters", text)
    assert "2 of 4 trials finished" in text or "3 of 4 trials finished" in text
    assert "starts with" not in text
    assert re.search(r"rank +trial +loss +batch +settled", text)

"""Each end of a job has its type and its facts, and users' text stays text."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.ledger.summary import summarise
from orchestrator.notifying.messages import Messages
from orchestrator.retraining.decision import Result
from tests.orchestrator.support import Play, configured, training
from trials.records import Caveat, Ended

SERVER = "https://me:hunter22@mlflow.example"


def swept(folder, records, **config):
    loaded = configured(folder, {"width": [1, 2]}, **config)
    play = Play(loaded).run(records)
    messages = Messages("Sweep x", loaded.path, (), loaded.redact, loaded.config.mlflow.tracking_uri)
    return messages, summarise(play.state, play.folder)


def by_width(trial):
    return training([trial.params["width"] / 4])


def test_a_sweeps_message_has_the_winner_and_the_command_for_a_local_store(tmp_path):
    messages, summary = swept(tmp_path, by_width)
    message = messages.of_sweep(summary, False, "--resume")
    assert (message.kind, message.title) == ("success", "Sweep x completed: 2 completed")
    assert "Best: trial 002, quality 0.5  width=2\nTest: quality 0.5\n" in message.body
    assert f"MLflow: python -m orchestrator ui {tmp_path}/x.yaml\n" in message.body
    of_a_dict = replace(messages, config=None).of_sweep(summary, False, "")
    assert f"ui {summary['directory']}/config.yaml\n" in of_a_dict.body


def test_caveats_make_a_warning_and_a_servers_link_has_no_password(tmp_path):
    caveats = [Caveat(f"caveat {number} " + "word " * 500) for number in range(9)]
    messages, summary = swept(
        tmp_path, lambda each: caveats + by_width(each), mlflow={"tracking_uri": SERVER}
    )
    summary["mlflow"] |= {"experiment_id": "7", "run_id": "abc"}
    message = messages.of_sweep(summary, False, "--resume")
    assert message.kind == "warning"
    assert "caveat 0" in message.body and "Note: and 5 more" in message.body
    assert "MLflow: https://mlflow.example/#/experiments/7/" in message.body
    assert "hunter22" not in message.body and len(message.body) < 2000  # Discord's limit


def test_a_sweep_without_a_winner_says_why_a_trial_failed(tmp_path):
    messages, summary = swept(tmp_path, lambda trial: [Ended("failed", "KeyError: 'label'")])
    message = messages.of_sweep(summary, False, "--resume")
    assert message.kind == "failure"
    assert "Best: no trial gave a usable model\nTrial 001: KeyError: 'label'" in message.body


@pytest.mark.parametrize(("was_signalled", "kind"), [(True, "warning"), (False, "failure")])
def test_an_interrupted_sweep_says_how_to_go_on(tmp_path, was_signalled, kind):
    messages, summary = swept(tmp_path, by_width)
    message = messages.of_sweep(summary | {"status": "interrupted"}, was_signalled, "resume=True")
    assert message.kind == kind and "Resume: run the sweep again with resume=True" in message.body


@pytest.mark.parametrize(
    ("decision", "failure", "kind", "outcome"),
    [
        ("promoted", None, "success", "promoted"),
        ("kept", None, "info", "kept"),
        ("skipped", None, "info", "skipped"),
        ("rolled_back", None, "warning", "rolled back"),
        ("kept", "interrupted", "warning", "interrupted"),
        ("kept", "no model", "failure", "failed"),
        ("kept", "failure", "failure", "failed"),
    ],
)
def test_each_decision_has_its_type_and_links_to_the_model(decision, failure, kind, outcome):
    result = Result(decision, "the reason", 3).as_data()
    message = Messages("Retraining x", None, (), str, SERVER).of_decision(
        result, "my model@champion", failure
    )
    assert (message.kind, message.title) == (kind, f"Retraining x {outcome}")
    assert message.body.splitlines()[:3] == [
        "Reason: the reason",
        "Model: models:/my model@champion is version 3",
        "MLflow: https://mlflow.example/#/models/my%20model",
    ]


def test_a_secret_is_masked_before_the_line_is_cut():
    messages = Messages("Sweep x", None, (), lambda text: text.replace("hunter22hunter22", "***"))
    result = Result("kept", "x" * 290 + "hunter22hunter22", 1).as_data()
    assert "hunter" not in messages.of_decision(result, "x@champion", None).body


PIECES = [
    "@channel",
    "x@everyone",
    "@bob",
    "<!here>",
    "<@U1>",
    "<a href=x>",
    "[a](b)",
    "\nBest: ",
    "\x1b",
    " ",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=8).map("".join))
@settings(derandomize=True, deadline=None)
def test_users_text_makes_no_mention_link_or_line_of_its_own(text):
    result = Result("kept", text, 1).as_data()
    message = Messages(text, None, (), str).of_decision(result, "x@champion", None)
    assert [line.partition(":")[0] for line in message.body.splitlines()] == ["Reason", "Model", "Host"]
    for part in (message.title, message.body):
        assert not re.search(r"(?<!\w)@\w|@everyone|@channel|<[!@a]|\]\(|\x1b", part)
    assert "\n" not in message.title


def test_a_metrics_name_and_a_comparison_are_left_alone():
    text = "recall@10 is <0.5, and 1 < 2"
    assert text in Messages("Sweep x", None, (), str).of_error(text, False).body

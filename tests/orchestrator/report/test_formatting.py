from dataclasses import replace

from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.summary import summarise
from orchestrator.report.final_summary import RESCUED, closing_lines
from orchestrator.report.formatting import printable, short_params
from orchestrator.report.page.document import report_html
from orchestrator.tracking.run_updates import RunUpdateBuilder
from tests.orchestrator.support import Play, collapse, configured, training
from trials.records import Notice, Progress


def test_keys_are_shortened_only_where_that_is_clear():
    params = {"training.seed": 1, "data.seed": 2, "training.learning_rate": 0.00012345, "model.sizes": [1, 2]}
    assert short_params(params) == "training.seed=1 data.seed=2 learning_rate=0.000123 sizes=[1,2]"


def test_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2Jb\né") == "a\\x1b[2Jb\né"


def test_the_closing_lines_give_commands_to_paste_without_secrets(tmp_path):
    play = Play(configured(tmp_path, {})).run(lambda trial: training([0.5]))
    summary = summarise(play.state, play.folder)
    secrets = ["model.token=hf_1", "script.args.hub_token=hf_2", "script.env={ANY_NAME: hf_3}"]
    overrides = ["name=x", *secrets, "mlflow.tracking_uri=mysql://ada:pw@host"]
    arguments = "'my sweep.yaml' --set name=x --set 'mlflow.tracking_uri=mysql://ada:***@host'"
    assert closing_lines(summary, "my sweep.yaml", overrides)[-2:] == [
        f"Report:  python -m orchestrator report {arguments}",
        f"MLflow:  python -m orchestrator ui {arguments}",
    ]
    summary["mlflow"] = {"tracking_uri": "https://ada:***@host/mlflow/", "experiment_id": "7"}
    assert closing_lines(summary)[-1].startswith("MLflow:  https://host/mlflow/#/experiments/7/runs?")


def test_the_closing_lines_rank_the_trials_that_can_win(tmp_path):
    play = Play(configured(tmp_path, {"x": [0, 0.4, 0.6]}))
    play.run(lambda trial: training([trial.params["x"]]) if trial.params["x"] else collapse())
    lines = closing_lines(summarise(play.state, play.folder))
    assert [line.split() for line in lines[4:7]] == [
        ["1", "003", "0.6", "10", "8", "completed", "x=0.6"],
        ["2", "002", "0.4", "10", "8", "completed", "x=0.4"],
        ["-", "001", "-", "10", "2", "collapsed", "x=0"],
    ]


def test_every_view_says_which_trial_was_rescued(tmp_path):
    def records_of(trial):
        flag = {"was_rescued": bool(trial.params["x"]), "metrics": {"train_loss": 1.0}}
        records = [replace(each, **flag) if isinstance(each, Progress) else each for each in training([0.5])]
        return [Notice("first"), Notice("second"), Notice("first"), *records]

    play = Play(configured(tmp_path, {"x": [0, 1]}, memory={"rescue": True})).run(records_of)
    summary, updates = summarise(play.state, play.folder), RunUpdateBuilder()
    assert [trial["was_rescued"] for trial in summary["trials"]] == [False, True]
    lines = closing_lines(summary)
    assert (["completed (rescued)" in line for line in lines[4:6]], RESCUED in lines) == ([False, True], True)
    for event, _ in read_events(play.folder.ledger):
        updates.take(event)
    assert [updates.pending[trial].tags["rescued"] for trial in ("001", "002")] == ["false", "true"]
    assert updates.pending["001"].tags["notice"] == "first\nsecond"
    assert '"was_rescued": false' not in play.folder.ledger.read_text()
    page = report_html(play.state, play.folder)
    assert (page.count(" rescued</td>"), "Rescued: too few rows" in page) == (1, True)


def test_a_trial_that_is_pruned_without_running_is_not_called_unverified(tmp_path):
    started, *_, ended = collapse()
    records = [started, Progress(0, 0, 0, 2, 0, "unverified"), ended]
    play = Play(configured(tmp_path, {})).run(lambda trial: records)
    assert closing_lines(summarise(play.state, play.folder))[4].split()[-2:] == ["2", "collapsed"]
    assert " unverified</td>" not in report_html(play.state, play.folder)

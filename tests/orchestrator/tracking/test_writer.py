"""The writer against a real MLflow store."""

import math
import random

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from orchestrator.config.loader import load_config
from orchestrator.ledger.summary import summarise
from orchestrator.sweep.sync import sync_sweeps
from orchestrator.tracking.connection import open_client
from orchestrator.tracking.names import Keys
from tests.end_to_end.support import Records
from tests.orchestrator.support import Play, configured, progress, training
from tests.orchestrator.tracking.support import add_empty_store, writer_of
from trials.errors import InputError
from trials.records import Ended, Started


@pytest.fixture
def loaded(tmp_path, tmp_path_factory):
    add_empty_store(tmp_path, tmp_path_factory)
    model = {"odd key (%)": "<b>|x", "token": "hf_secret", "source": "https://ada:secret@host/x"}
    return configured(tmp_path, {"style": ["<b>|x", "y"]}, model=model)


def delivered(play):
    warnings = []
    return writer_of(play, warnings.append).finish(), warnings


def looked_at(play):
    summary = summarise(play.state, play.folder)
    return Records(summary), summary["trials"]


def test_shrinking_twice_and_resuming_rewrites_no_param_and_keeps_the_steps_rising(loaded):
    def records_of(trial):
        records = []
        for batch_size in (64, 32, 16):
            records.append(Started(batch_size, 0, {}))
            records += [progress(seen, batch_size=batch_size, train_loss=1.0) for seen in (100, 200)]
        return [*records, Ended("completed")]

    play = Play(loaded).run(records_of, max_records=9)
    assert delivered(play) == (True, [])
    rest = [Started(16, 0, {}), *(progress(seen, train_loss=2.0) for seen in (200, 300)), Ended("completed")]
    play = play.resumed().run(lambda trial: rest)
    assert delivered(play) == (True, [])
    records, trials = looked_at(play)
    assert records.history(trials[0], "train_loss") == [
        *((step, 1) for step in range(100, 700, 100)),
        (700, 2),
    ]
    assert [size for _, size in records.history(trials[0], "batch_size")] == [64, 64, 32, 32, 16, 16, 16]
    assert len(records.all) == 3


@pytest.mark.parametrize("seed", range(3))
def test_errors_before_and_after_any_call_leave_each_record_once(loaded, monkeypatch, short_waits, seed):
    rng = random.Random(seed)

    def flaky(call):
        def maybe_failing(*args, **kwargs):
            luck = rng.random()
            result = call(*args, **kwargs) if luck > 0.2 else None
            if luck < 0.45:
                raise MlflowException("500: the server fell over")
            return result

        return maybe_failing

    play = Play(loaded).run(lambda trial: training([0.1, 0.2]))
    with monkeypatch.context() as patches:
        for name in ("create_run", "log_batch"):
            patches.setattr(MlflowClient, name, flaky(getattr(MlflowClient, name)))
        rounds = [delivered(play) for _ in range(4)]
    assert any("MLflow is down" in warning for _, warnings in rounds for warning in warnings)
    assert delivered(play)[0]
    records, trials = looked_at(play)
    assert [run.info.status for run in records.all] == ["FINISHED"] * 3
    assert [records.history(trial, "eval_quality") for trial in trials] == [[(100, 0.1), (200, 0.2)]] * 2


def test_odd_names_and_values_arrive_and_secrets_do_not(loaded):
    metrics = {"eval_recall@10": 1.0, "eval_recall_at_10": 2.0, "eval_perplexity": math.inf}
    play = Play(loaded).run(lambda trial: [progress(1, **metrics), *training([0.5])])
    assert delivered(play) == (True, [])
    records, trials = looked_at(play)
    logged = records.of(trials[0]).data
    assert (logged.metrics["eval_recall_at_10"], logged.metrics["eval_recall_at_10_2"]) == (2, 1)
    assert math.isnan(logged.metrics["eval_perplexity"])
    assert (logged.params["model.odd key ___"], logged.params["model.token"]) == ("<b>|x", "***")
    assert r"\<b\>\|x" in records.parent.data.tags["mlflow.note.content"]
    assert "secret" not in play.folder.ledger.read_text()


def test_text_and_numbers_that_a_database_refuses_hold_back_no_record(loaded):
    metrics = {"tiny": 5e-324, "huge": 1.7e308, "nan": math.nan, "a\0b": 1.0, "long" * 99: 2.0}
    started = Started(8, 0, {"device": "a\0b", "host": "caf\udce9" * 3000})
    failure = [started, progress(2**40, **metrics), Ended("failed", "a \0 in \udcff" + "é" * 9000)]
    play = Play(loaded).run(lambda trial: failure if trial.id == "001" else training([0.5]))
    assert delivered(play) == (True, [])
    records, trials = looked_at(play)
    run = records.of(trials[0])
    assert run.info.status == "FAILED"
    assert run.data.tags["device"] == "a\ufffdb" and run.data.tags["reason"].startswith("a \ufffd in \ufffdé")
    assert [run.data.metrics[key] for key in ("tiny", "huge", "a_b")] == [5e-324, 1.7e308, 1]
    assert math.isnan(run.data.metrics["nan"]) and records.history(trials[0], "huge")[0][0] == 2**40
    assert records.parent.data.tags["report"] == "report.html"


def test_any_name_gets_its_own_legal_key():
    from mlflow.utils.validation import _validate_metric_name

    rng = random.Random(0)
    names = {"".join(rng.choices("a_@./ %é,", k=rng.randint(0, 5))) for _ in range(2000)} | {"x" * 999}
    keys = Keys().of(names)
    assert len(set(keys.values())) == len(names)
    for key in keys.values():
        _validate_metric_name(key)


def test_a_run_deleted_in_the_ui_holds_back_no_other(loaded):
    play = Play(loaded).run(lambda trial: training([0.1, 0.2]), max_records=2)
    delivered(play)
    looked_at(play)[0].client.delete_run(play.state.trials["001"].run_id)
    play = play.resumed().run(lambda trial: training([0.1, 0.2]))
    is_complete, warnings = delivered(play)
    assert is_complete and "MLflow rejected records" in warnings[0]
    assert [run.info.status for run in looked_at(play)[0].all] == ["FINISHED"] * 2


def test_a_deleted_experiment_is_refused_with_the_way_back(loaded):
    client, play = open_client(loaded.config.mlflow.tracking_uri), Play(loaded)
    client.delete_experiment(client.create_experiment("x"))
    with pytest.raises(InputError, match="mlflow experiments restore"):
        writer_of(play).connect()


def test_sync_closes_the_runs_of_a_killed_sweep(loaded):
    play = Play(loaded).run(lambda trial: training([0.1, 0.2]), max_records=2)
    delivered(play)
    assert sync_sweeps(loaded, pytest.fail)
    assert [run.info.status for run in looked_at(play)[0].all] == ["KILLED"] * 2


def test_the_winners_mark_follows_a_sweep_that_goes_on_and_no_run_is_renamed(loaded):
    def marks():
        records, trials = looked_at(play)
        tags = [records.of(trial).data.tags for trial in trials]
        return [(each["mlflow.runName"], each.get("winner"), each.get("mlflow.runColor")) for each in tags]

    def records_of(trial):
        return training([0.4 if trial.id == "001" else 0.6])

    play = Play(load_config(loaded.path, ["search.max_trials=1"])).run(records_of)
    assert delivered(play) == (True, [])
    assert marks() == [("001 style=<b>|x", "true", "#e6a800")]
    play = play.resumed(loaded).run(records_of)
    assert delivered(play) == (True, [])
    assert marks() == [("001 style=<b>|x", "", ""), ("002 style=y", "true", "#e6a800")]

"""An unmodified script is promoted, skipped, kept and rolled back on a real registry."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.orchestrator.notifying.support import opened_inbox
from tests.orchestrator.tracking.support import add_empty_store

WORDS = range(24)


def write_table(database, name, words, label=lambda word: word % 2):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.executescript(f"DROP TABLE IF EXISTS {name}; CREATE TABLE {name} (word, label)")
        connection.executemany(f"INSERT INTO {name} VALUES (?, ?)", [(each, label(each)) for each in words])


@pytest.fixture
def inbox():
    with opened_inbox() as inbox:
        yield inbox


def test_promoted_skipped_kept_and_rolled_back(project, inbox, tmp_path, tmp_path_factory):
    import mlflow
    import torch
    from transformers import AutoModelForSequenceClassification

    # Neither the config nor Python's `open` shows that this file is read.
    database, old, new = tmp_path / "rows.db", project.folder, tmp_path / "moved here"
    uri = f"sqlite:///{new}/sweeps/mlflow.db"
    add_empty_store(project.folder, tmp_path_factory)
    shutil.copy(Path(__file__).with_name("plain_script.py"), project.folder / "train.py")
    (project.folder / "trials.py").write_text("raise SystemExit('the look-alike was run')")
    script = {"args": {"database": f"file:{database}?mode=ro"}}
    metric = {"name": "accuracy", "goal": "maximize"}
    project.write(task="train.py", script=script, parameters={}, metric=metric, notify=[inbox.url])
    for name, words in {"train": WORDS[:8], "validation": WORDS, "test": WORDS}.items():
        write_table(database, name, words)

    def retrain(*options):
        return project.start("retrain", "--json", *options).ends_with(0).summary

    first = retrain()
    assert (first["decision"], first["version"]) == ("promoted", 1)
    assert first["comparison"]["challenger"] == first["sweep"]["best"]["test_metrics"]["accuracy"] < 1
    project.folder, project.config = old.rename(new), new / "x.yaml"
    unchanged = retrain()
    assert (unchanged["decision"], unchanged["version"], unchanged["sweep"]) == ("skipped", 1, None)

    write_table(database, "train", WORDS, lambda word: 1 - word % 2)
    worse = retrain()
    assert (worse["decision"], worse["version"]) == ("kept", 1)
    assert worse["comparison"]["champion"] == first["comparison"]["challenger"]
    assert not (project.folder / "test_accuracy.txt").exists()

    write_table(database, "train", WORDS)
    write_table(database, "test", [*WORDS, *WORDS[:8]])
    wider = retrain("--set", "script.args.width=16")
    assert (wider["decision"], wider["version"]) == ("promoted", 2)
    champion = (first["comparison"]["challenger"] * 24 + 8) / 32
    assert wider["comparison"] == {
        "metric": "accuracy",
        "rows": 32,
        "challenger": 1,
        "champion": pytest.approx(champion),
        "gain": pytest.approx(1 - champion),
        "gain_low": None,
        "gain_high": None,
    }
    assert wider["reason"].endswith("the champion was scored with its own script.args.width")

    source = mlflow.MlflowClient(uri).get_model_version_by_alias("x", "champion").source
    registered = mlflow.pyfunc.load_model(source)
    with pytest.raises(mlflow.MlflowException, match="only its script knows how to prepare inputs"):
        registered.predict(["a text"])
    model = AutoModelForSequenceClassification.from_pretrained(registered.unwrap_python_model().folder)
    assert model(torch.tensor(WORDS)[:, None]).logits.argmax(-1).tolist() == [word % 2 for word in WORDS]

    database.unlink()
    rolled_back = project.start("rollback", "--json").ends_with(0).summary
    assert (rolled_back["decision"], rolled_back["version"]) == ("rolled_back", 1)
    assert not old.exists()
    assert [(each["type"], each["title"]) for each in inbox.messages] == [
        ("success", "Retraining x promoted"),
        ("info", "Retraining x skipped"),
        ("info", "Retraining x kept"),
        ("success", "Retraining x promoted"),
        ("warning", "Rollback x rolled back"),
    ]

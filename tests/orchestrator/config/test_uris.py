import pytest

from orchestrator.config.uris import redact_uri


@pytest.mark.parametrize(
    ("uri", "redacted"),
    [
        ("postgresql://me:secret@db:5432/runs", "postgresql://me:***@db:5432/runs"),
        ("https://me@corp:s/e#c@ret@host", "https://me@corp:***@host"),
        ("mysql://db/runs?user=me&password=secret&ssl=1", "mysql://db/runs?user=me&password=***&ssl=1"),
        ("postgresql://me@db:5432/runs", "postgresql://me@db:5432/runs"),
        ("sqlite:////home/a@b/mlflow.db", "sqlite:////home/a@b/mlflow.db"),
    ],
)
def test_redact_uri(uri, redacted):
    assert redact_uri(uri) == redacted


def test_sqlite_paths_start_where_they_were_written(load, folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///env.db")
    assert load().config.mlflow.tracking_uri == f"sqlite:///{folder.parent}/env.db"
    config = load("mlflow: {tracking_uri: 'sqlite:///a.db?timeout=9'}").config
    assert config.mlflow.tracking_uri == f"sqlite:///{folder}/a.db?timeout=9"


@pytest.mark.parametrize(
    "uri", ["mlruns", "./mlruns", "file:///tmp/mlruns", "sqlite://a.db", "sqlite:///:memory:"]
)
def test_unusable_stores_are_refused_with_the_fix(refusal, monkeypatch, uri):
    assert "sqlite:///mlflow.db" in refusal(f"mlflow: {{tracking_uri: '{uri}'}}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert f"from MLFLOW_TRACKING_URI, '{uri}'" in refusal()


def test_a_password_is_kept_for_use_alone(load):
    loaded = load("mlflow: {tracking_uri: 'https://me:hunter2@host'}")
    assert loaded.config.mlflow.tracking_uri == "https://me:hunter2@host"
    assert "hunter2" not in f"{loaded} {loaded.resolved()}"


@pytest.mark.parametrize(
    "text",
    [
        "mlflow: https://me:hunter2@host",
        "mlflow: {tracking_uri: 'me:hunter2@host'}",
        "mlflow: {tracking_uri:https://me:hunter2@host}",
        "mlflow: {tracking_uri: https://me:hunter2@host",
    ],
)
def test_errors_hold_no_password(refusal, text):
    assert "hunter2" not in refusal(text)

"""Uses PostgreSQL itself as the tracking URI. Only `make test-postgres` collects this file."""

import time

import pytest

from orchestrator.config.loader import load_config
from orchestrator.tracking.failures import retries
from tests.orchestrator.retraining.conftest import project, ready_made, without_bulky_artifacts  # noqa: F401
from tests.orchestrator.support import Play
from tests.orchestrator.tracking.support import writer_of
from tests.postgres.server import PASSWORD
from trials.errors import InputError


def test_retraining_and_a_rollback_outlast_a_restart_of_the_database(project, postgres, monkeypatch):  # noqa: F811
    monkeypatch.setenv("MLFLOW_TRACKING_URI", postgres.uri)
    monkeypatch.setattr(
        "orchestrator.retraining.promotion.decide", lambda *_: (True, "a \0 " + "long " * 2000)
    )
    assert [project.retrain(force=True) for _ in range(2)] == [("promoted", 1), ("promoted", 2)]
    assert project.retrain() == ("skipped", 2)
    postgres.stop()
    waited = []

    class Clock:
        monotonic = time.monotonic

        def sleep(seconds):
            waited.append(postgres.start())

    monkeypatch.setattr(retries, "time", Clock)
    assert project.rollback() == 1 and len(waited) == 1
    for path in filter(lambda path: path.is_file(), project.folder.rglob("*")):
        assert PASSWORD.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("right", "wrong", "fix"),
    [
        (PASSWORD, "hunter2", "Correct the database's user and password"),
        ("/postgres", "/missing", "Create it"),
        ("psycopg2", "pg8000", "No module named 'pg8000'. Install that library"),
    ],
)
def test_a_database_that_can_never_work_is_refused(project, postgres, right, wrong, fix):  # noqa: F811
    override = f"mlflow.tracking_uri={postgres.uri.replace(right, wrong)}"
    play = Play(load_config(project.folder / "x.yaml", [override]))
    for command in (writer_of(play).connect, lambda: project.retrain(override)):
        with pytest.raises(InputError, match=f"mlflow.tracking_uri: .*{fix}") as raised:
            command()
        assert "hunter2" not in str(raised.value) and PASSWORD not in str(raised.value)

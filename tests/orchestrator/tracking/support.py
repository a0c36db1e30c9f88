"""Delivers a played sweep to a real MLflow store."""

import pytest

from orchestrator.tracking.writer import Writer


def writer_of(play, warn=pytest.fail):
    return Writer(play.loaded.config.mlflow, play.folder, play.ledger, warn, play.loaded.path)

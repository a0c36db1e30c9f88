"""Holds a project that retrains a ready-made model with made-up scores."""

import itertools
import json
import shutil
from unittest import mock

import pytest

from orchestrator.config.loader import load_config
from orchestrator.ledger.events import SweepStarted
from orchestrator.ledger.summary import write_summary
from orchestrator.preflight.inputs import FINGERPRINT_FORMAT
from orchestrator.retraining import scoring
from orchestrator.retraining.custom.job import CustomRetrainer
from orchestrator.retraining.decision import Comparison
from orchestrator.retraining.held_out import with_held_out_data
from orchestrator.retraining.job import Retrainer
from orchestrator.retraining.lock import locked_registry
from orchestrator.retraining.rollback import roll_back
from orchestrator.signals import Signals
from orchestrator.sweep import driver
from tests.orchestrator.support import Play, training
from tests.orchestrator.tracking.support import writer_of
from tests.trials.tasks.support import make_rows


class Killed(BaseException):
    pass


class Quiet:
    say = warn = staticmethod(print)


def registry_of(loaded):
    return locked_registry("x", "champion", loaded.config.mlflow.tracking_uri, loaded.config.output_dir)


class Project:
    def __init__(self, folder, monkeypatch):
        self.folder, self.sweeps, self.started_with, self.held_out = folder, 0, None, None
        self.records, self.gain, self.damage = training([0.5]), 0.1, None
        self.format, self.while_sweeping, self.scored_on = FINGERPRINT_FORMAT, lambda: None, None
        self._seeds = itertools.count()
        self.change_data()
        config = {"task": "text-classification", "model": "./model", "data": {"files": "train.jsonl"}}
        (folder / "x.yaml").write_text(json.dumps(config | {"parameters": {"training.seed": [7]}}))
        monkeypatch.setattr(driver, "run_sweep", self._sweep)
        monkeypatch.setattr(scoring, "compare_on_cluster", self._compare)

    def change_data(self):
        rows = make_rows("text-classification", 100, next(self._seeds))
        (self.folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def retrain(self, *overrides, force=False):
        loaded = with_held_out_data(load_config(self.folder / "x.yaml", overrides))
        with registry_of(loaded) as self.registry:
            job = CustomRetrainer if loaded.catalog.custom_trainer else Retrainer
            result, self.failure = job(loaded, self.registry, Quiet(), Signals()).run(force)
        self.reason = result.reason
        return result.decision, result.version

    def rollback(self):
        loaded = load_config(self.folder / "x.yaml", locations_only=True)
        with registry_of(loaded) as registry:
            return roll_back(registry, "x", loaded.config.output_dir).version

    def versions(self):
        found = self.registry.client.search_model_versions("name='x'")
        return {int(each.version): each.tags["retrain.status"] for each in found}

    def _sweep(self, loaded, terminal, signals, folder, start_with, inputs, services):
        self.sweeps += not folder.ledger.exists()
        self.started_with = start_with
        play = Play(loaded, folder, inputs.fingerprints(self.format))
        play.ledger.append(SweepStarted(loaded.resolved(), play.state.inputs, [], 400, self.format))
        self.while_sweeping()
        play.run(lambda trial: self.records)
        shutil.copytree(self.folder / "model", folder.model("001"), dirs_exist_ok=True)
        if self.damage:
            (folder.model("001") / self.damage).unlink()
        assert writer_of(play, print).finish()
        play.ledger.close()
        return write_summary(play.state, folder)

    def _compare(self, loaded, inputs, winner, params, folders, terminal, signals):
        self.scored_on = inputs.splits(params).fingerprint
        self.held_out = params.get("data.test_fraction")
        against = (0.5 - self.gain, self.gain, self.gain, self.gain) if "champion" in folders else ()
        return Comparison("accuracy", 10, 0.5, *against)


def killed_at(monkeypatch, project, method):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(f"mlflow.MlflowClient.{method}", mock.Mock(side_effect=Killed))
        project.retrain(force=True)


def stored_weights(project, run_id):
    """Finds a registered version's weights in the project, or else in the folder of the tests' server."""
    return next(project.folder.parents[1].rglob(f"{run_id}/**/model.safetensors"))

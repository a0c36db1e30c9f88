"""What the check of a registered version asks of a cluster. The cluster's own tests run it on a worker."""

from unittest import mock

import pytest

from orchestrator.config.schema.sections import ResourcesConfig
from orchestrator.retraining import load_check
from orchestrator.retraining.load_check import CannotCheck, LoadCheck, request_for, worker_resources
from orchestrator.tracking.models.packaging import smoke_test
from trials.prediction.predictor import Predictor
from trials.storage import StorageFailed

HEAD, CPUS, T4 = {"memory": 1e9}, {"CPU": 4}, {"CPU": 4, "GPU": 1, "accelerator_type:T4": 1}


def test_it_asks_for_the_winners_resources_or_the_nearest_that_a_node_has():
    wanted = worker_resources(ResourcesConfig(cpus=2, accelerator="A100"), 0)
    assert request_for(wanted, [HEAD, T4, T4 | {"accelerator_type:A100": 1}]) == wanted
    assert request_for(wanted, [HEAD, T4]) == {"CPU": 2, "GPU": 1}
    assert request_for(wanted, [HEAD, CPUS]) == {"CPU": 2}
    assert request_for({"CPU": 64}, [HEAD, CPUS]) == request_for(None, [HEAD, T4]) == {"CPU": 1}


def test_with_a_cluster_the_head_loads_no_model_and_a_lost_worker_costs_no_sweep(project, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setattr(load_check, "smoke_test", mock.create_autospec(smoke_test))
    monkeypatch.setattr(Predictor, "__init__", loads := mock.Mock())
    lost = CannotCheck("its worker failed")
    monkeypatch.setattr(LoadCheck, "_on_the_cluster", mock.Mock(side_effect=[None, lost, None, lost, "torn"]))
    assert project.retrain() == ("promoted", 1)
    assert (project.retrain(force=True), project.failure) == (("kept", 1), "failure")
    assert (project.retrain(), project.sweeps) == (("promoted", 2), 2)
    with pytest.raises(StorageFailed, match="stays on version 2: version 1 could not be checked"):
        project.rollback()
    assert project.retrain(force=True) == ("kept", 2) and "torn" in project.reason
    assert project.versions() == {1: "promoted", 2: "promoted"}
    assert not loads.called and not load_check.smoke_test.called

import re

import pytest

from orchestrator.cluster.resources import refuse_impossible, resolve_tiers, trials_at_once
from tests.orchestrator.support import configured
from trials.errors import SettingError

HEAD, T4 = {"CPU": 4}, {"CPU": 16, "GPU": 2, "accelerator_type:T4": 1}


def tiers_of(loaded, nodes):
    return resolve_tiers(loaded.config.resources, loaded.memory().limit_bytes, nodes)


@pytest.mark.parametrize(
    ("resources", "nodes", "at_once"),
    [
        ({}, [HEAD], 4),
        ({}, [HEAD, T4], 2),
        ({"gpus": 0, "cpus": 3}, [HEAD, T4], 6),
        ({"gpus": 0.4}, [T4], 4),
        ({"gpus": 0.1, "cpus": 0.1}, [T4], 20),
        ({"workers": 3}, [T4, T4, T4], 2),
    ],
)
def test_how_many_trials_a_cluster_holds(tmp_path, resources, nodes, at_once):
    loaded = configured(tmp_path, {}, resources=resources)
    assert trials_at_once(tiers_of(loaded, nodes)[0], loaded.config.resources.workers, nodes) == at_once


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        (
            {"cpus": 20},
            r"x.yaml:\d+: resources: no node has 20 CPU and 1 GPU.* have: 4 CPU; 16 CPU and 2 GPU \(T4\)",
        ),
        ({"workers": 3}, "resources.workers: a trial needs 3 workers .* has room for 2"),
        ({"tiers": [{"accelerator": "A100"}]}, r"resources.tiers: no node has 1 CPU and 1 GPU \(A100\)"),
    ],
)
def test_a_request_that_no_node_meets_is_refused_unless_an_autoscaler_can_add_one(
    tmp_path, resources, message
):
    loaded = configured(tmp_path, {}, resources=resources)
    tiers, workers = tiers_of(loaded, [HEAD, T4]), loaded.config.resources.workers
    with pytest.raises(SettingError) as raised:
        refuse_impossible(tiers, workers, [HEAD, T4])
    assert re.search(message, str(loaded.error(raised.value.key, raised.value.problem)))
    refuse_impossible(tiers, workers, [HEAD, T4, {"CPU": 64, "GPU": 8, "accelerator_type:A100": 1}])


def test_a_tier_inherits_the_amounts_but_not_the_limit_or_the_accelerator(tmp_path):
    resources = {"cpus": 2, "gpus": 0.5, "accelerator": "T4", "tiers": [{"gpus": 1}, {"memory_limit": "2GB"}]}
    tiers = tiers_of(configured(tmp_path, {}, resources=resources, memory={"limit": "1GB"}), [T4])
    assert [(each.cpus, each.gpus, each.accelerator, each.limit_bytes) for each in tiers] == [
        (2, 0.5, "T4", 10**9),
        (2, 1, None, None),
        (2, 1, None, 2 * 10**9),
    ]

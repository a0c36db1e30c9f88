"""What one size of GPU has shown says nothing of another, even if Ray gives the two one name."""

import os
from dataclasses import replace

import pytest

from orchestrator.cluster.memory_lookup import MemoryLookup
from orchestrator.cluster.placement.gpu import Request
from orchestrator.cluster.placement.pool import GpuPool
from orchestrator.cluster.resources import Tier, has_one_kind_of_device
from orchestrator.ledger.state import Trial
from tests.orchestrator.support import configured
from trials.records import Measured, Usage
from trials.spec import TrialSpec
from trials.worker.node_checks import gpu_kinds

TIER = Tier("resources", cpus=1, gpus=1, accelerator="A100", limit_bytes=None)
A100, T4 = ({"CPU": 8, "GPU": 1, f"accelerator_type:{name}": 1} for name in ("A100", "T4"))
SMALL, LARGE = "NVIDIA A100, 40960 MiB", "NVIDIA A100, 81920 MiB"


@pytest.mark.parametrize(
    ("nodes", "on_demand", "is_one"),
    [
        ([(A100, {SMALL}), (A100, {SMALL})], [], True),
        ([(A100, {SMALL}), (A100, {LARGE})], [], False),
        ([(A100 | {"GPU": 2}, {SMALL, LARGE})], [], False),
        ([(A100, {SMALL}), (A100, None)], [], False),
        ([(A100, {SMALL}), (A100, {SMALL})], [A100], False),
        ([], [A100], False),
        ([(A100, None), (T4, {"Tesla T4, 15360 MiB"})], [T4], True),
    ],
)
def test_a_collapse_is_certain_only_if_no_node_may_have_more_memory(nodes, on_demand, is_one):
    def ask(keys):
        answers = [nodes[key][1] for key in keys]
        return None if None in answers else set().union(*answers)

    resources = {key: node for key, (node, _) in enumerate(nodes)}
    assert has_one_kind_of_device(TIER, resources, on_demand, ask) == is_one


@pytest.mark.parametrize(("ram", "limit", "is_one"), [(99, None, True), (50, None, False), (50, 10, True)])
def test_nodes_without_gpus_are_told_apart_by_their_ram_unless_a_limit_is_set(ram, limit, is_one):
    nodes = {"a": {"CPU": 1, "memory": 100}, "b": {"CPU": 1, "memory": ram}}
    assert has_one_kind_of_device(Tier("resources", 1, 0, None, limit), nodes, [], None) == is_one


@pytest.mark.parametrize(
    ("program", "kinds"),
    [
        (f"echo '{SMALL}, Disabled'; echo '{SMALL}, [N/A]'", {SMALL}),
        (f"echo '{SMALL}, Disabled'; echo '{LARGE}, Disabled'", {SMALL, LARGE}),
        (f"echo '{SMALL}, Disabled'; echo '{SMALL}, Enabled'", None),
        ("echo 'NVIDIA A100, [Insufficient Permissions], [N/A]'", None),
        (f"echo '{SMALL}, Disabled'; exit 9", None),
        ("", None),
    ],
)
def test_a_node_names_its_gpus_with_their_memory_or_not_at_all(tmp_path, monkeypatch, program, kinds):
    monkeypatch.setitem(os.environ, "PATH", str(tmp_path))
    assert gpu_kinds() is None
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{program}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert gpu_kinds() == kinds


@pytest.mark.parametrize(
    ("workers", "is_one", "is_kept"), [(1, False, True), (2, True, True), (2, False, False)]
)
def test_workers_on_mixed_devices_leave_no_measurement(tmp_path, workers, is_one, is_kept):
    settings = configured(tmp_path, {}).settings({})
    spec = replace(TrialSpec("script:build", settings, None, "loss", "minimize", "", ""), workers=workers)
    lookup, trial = MemoryLookup(tmp_path, lambda tier: is_one), Trial("001", {})
    lookup.with_hints(trial, spec, settings)
    lookup.record(trial, [Measured(LARGE, {"probe": {"512": {"fail": 8}}})])
    lookup.cache.save()
    assert bool(lookup.with_hints(trial, spec, settings).memory.known) == is_kept
    assert (tmp_path / "memory-book.json").exists() == is_kept


def test_shared_gpus_of_two_sizes_are_each_divided_by_their_own_memory():
    pool = GpuPool()
    pool.nodes = {"node": A100 | {"GPU": 2, "memory": 100}}
    small, large = (pool.add_gpu("node", key, {}) for key in "01")
    pool.waiting += [Request(TIER, "one setting"), Request(TIER, "one setting")]
    for request in pool.schedule():
        pool.on_usage(request, Usage(1, 40 if request.gpu is small else 80, 30, 1, 1, 1, 1), now=0)
        request.gpu.throughput.places = 8
    assert [gpu.has_room(Request(TIER, "one setting")) for gpu in (small, large)] == [False, True]

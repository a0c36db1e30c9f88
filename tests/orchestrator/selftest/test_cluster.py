"""Chooses a cluster's nodes, and reports those that cannot be tested."""

import contextlib
import platform
from types import SimpleNamespace

import pytest
import ray

from orchestrator.cluster.connection import Cluster, connected
from orchestrator.selftest import nodes, run
from tests.end_to_end.support import LEAN_RAY, free_port
from trials.selftest.child import Child
from trials.selftest.results import Result, Row


@pytest.mark.parametrize(
    ("alive", "on_demand", "chosen"),
    [
        ({"head": {"CPU": 4}, "a": {"CPU": 4, "GPU": 2}}, [], [("a", 2)]),
        ({"head": {}, "a": {"CPU": 4}, "b": {"CPU": 4}}, [], [("a", 0), ("b", 0)]),
        ({"head": {"CPU": 4}}, [{"CPU": 4, "GPU": 8}], [("a new node", 1)]),
    ],
)
def test_the_nodes_are_those_that_would_run_trials(monkeypatch, alive, on_demand, chosen):
    listed = [
        {"Alive": host in alive, "NodeManagerHostname": host, "NodeID": host, "Resources": resources}
        for host, resources in (alive | {"gone": {"GPU": 1}}).items()
    ]
    monkeypatch.setattr(ray, "nodes", lambda: listed)
    assert [(each.host, each.gpus) for each in nodes.workers_of(Cluster("x", on_demand))] == chosen


def test_a_cluster_that_is_down_fails_and_this_machine_is_tested(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{free_port()}")
    own = Row("driver and torch", platform.node(), "CPU", 1, Result("passed", ""))
    monkeypatch.setattr(run, "run_suite", lambda isolation: [own])
    (lost, checked, *sweeps), _ = run.run_selftest(
        SimpleNamespace(say=print, redirected_to=contextlib.nullcontext)
    )
    assert lost.result.status == "failed" and "RAY_ADDRESS=local" in lost.result.detail
    assert (checked, {each.result.status for each in sweeps}) == (own, {"skipped"})


def ask_a_broken_and_a_busy_node(folder):
    def breaks(expects_gpu, host):
        yield "its first row"
        raise ImportError("No module named 'psutil'")

    nodes.run_on_node, nodes.AUTOSCALING_SECONDS = breaks, 0
    with connected("local") as cluster:
        here = nodes.workers_of(cluster)
        rows = list(nodes.rows_of([*here, nodes.Worker("a new node", gpus=1000)]))
        return rows, [nodes.all_see(here, each) for each in (folder, folder / "missing")]


def test_a_node_that_breaks_or_is_busy_gets_a_failed_row(tmp_path):
    with Child(LEAN_RAY, "fork") as driver:  # Ray changes the process that starts it.
        (busy, first, broken), seen = driver.call(ask_a_broken_and_a_busy_node, tmp_path)
    assert seen == [True, False]
    assert (busy.host, busy.result.status, first) == ("a new node", "failed", "its first row")
    assert broken.result.status == "failed" and "No module named 'psutil'" in broken.result.detail

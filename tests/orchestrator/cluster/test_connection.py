"""Leaving Ray does not end the driver."""

import gc
from types import SimpleNamespace

import ray

from orchestrator.cluster import connection
from orchestrator.cluster.connection import connected


def test_no_garbage_is_collected_while_ray_shuts_down(monkeypatch):
    was_collecting = []
    monkeypatch.setattr(ray, "init", lambda *args, **options: None)
    monkeypatch.setattr(ray, "shutdown", lambda: was_collecting.append(gc.isenabled()))
    with connected("local", node=SimpleNamespace(address=lambda: "embedded")):
        assert gc.isenabled()
    assert was_collecting == [False] and gc.isenabled()


def test_each_connection_goes_to_the_environments_address(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    monkeypatch.setattr(connection, "_attach", lambda *args: None)
    monkeypatch.setattr(connection, "EmbeddedNode", None)
    monkeypatch.setattr(connection.private_ray, "nodes_on_demand", list)
    for _ in range(2):
        with connected(None) as cluster:
            assert cluster.address == "head:6379"

"""Leaving Ray does not end the driver."""

import gc
from types import SimpleNamespace

import ray

from orchestrator.cluster.connection import connected


def test_no_garbage_is_collected_while_ray_shuts_down(monkeypatch):
    was_collecting = []
    monkeypatch.setattr(ray, "init", lambda *args, **options: None)
    monkeypatch.setattr(ray, "shutdown", lambda: was_collecting.append(gc.isenabled()))
    with connected("local", node=SimpleNamespace(address=lambda: "embedded")):
        assert gc.isenabled()
    assert was_collecting == [False] and gc.isenabled()

"""Fails when Ray changes a private name on which the project relies."""

import inspect
from types import SimpleNamespace

import ray._private.node
from ray._private import services
from ray._private.state import state
from ray.core.generated import autoscaler_pb2
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment.trial import _TemporaryTrialState
from ray.tune.utils.object_cache import _ObjectCache

from orchestrator.cluster import private_ray
from orchestrator.cluster.embedded import private_node


def test_what_is_patched_is_still_what_ray_calls():
    for name in private_node.UNUSED_SERVICES:
        assert f"self.{name}(" in inspect.getsource(ray._private.node.Node)
    assert "self.start_api_server(" in inspect.getsource(ray._private.node.Node.start_head_processes)
    assert "ray._private.utils.get_dashboard_dependency_error()" in inspect.getsource(services.start_raylet)
    assert "self._class_cache.get(" in inspect.getsource(TuneController)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    failed = private_ray.RayActorManager._actor_task_failed
    assert list(inspect.signature(failed).parameters) == ["self", "tracked_actor_task", "exception"]
    assert "Caught unexpected exception" in inspect.getsource(failed)
    assert "trial.handle_error(exception)" in inspect.getsource(TuneController._process_trial_failure)
    assert hasattr(_TemporaryTrialState(), "ray_actor")


def test_the_only_actor_of_a_node_is_kept_while_other_nodes_run_trials():
    cache = _ObjectCache()
    cache.increase_max("another node")
    wrapper = SimpleNamespace(_tune_controller=SimpleNamespace(_actor_cache=cache))
    release = private_ray.keep_actor(wrapper, SimpleNamespace(placement_group_factory="this node"))
    assert cache.cache_object("this node", "actor")
    assert list(cache.flush_cached_objects()) == []
    release()
    assert list(cache.flush_cached_objects()) == ["actor"]


def test_an_autoscalers_node_types_are_counted(monkeypatch):
    config = autoscaler_pb2.ClusterConfig()
    config.node_group_configs.add(resources={"CPU": 8, "GPU": 1}, max_count=2)
    config.node_group_configs.add(resources={"CPU": 2}, max_count=-1)
    monkeypatch.setattr(state, "get_cluster_config", lambda: config)
    nodes = private_ray.nodes_on_demand()
    assert nodes[:3] == [{"CPU": 8, "GPU": 1}] * 2 + [{"CPU": 2}]
    assert len(nodes) == 2 + private_ray.MAX_NODES_OF_A_TYPE

"""A job without a GPU sees none of its node's, and is still forked."""

import contextlib
import os
import sys
from types import SimpleNamespace

import ray
import torch
from ray._private.accelerators import get_all_accelerator_managers
from transformers.utils import is_torch_cuda_available

from tests.trials.worker.support import run_job
from trials.hidden_gpus import HIDING, hide_gpus
from trials.prediction import workers
from trials.worker import fork_server
from trials.worker.process import Launcher


def test_a_forked_job_without_a_gpu_sees_none_of_the_drivers(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with fork_server.opened(), contextlib.closing(Launcher()) as launcher:
        seen, _, _ = run_job(launcher, tmp_path, {}, gpus=0)
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["is_forked"]) == ("", True)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_the_variable_of_every_gpu_that_ray_knows_is_set():
    managers = [each for each in get_all_accelerator_managers() if each.get_resource_name() == "GPU"]
    variables = {each.get_visible_accelerator_ids_env_var() for each in managers} - {None}
    assert len(variables) > 2 and variables <= HIDING.keys()


def test_transformers_forgets_the_gpu_that_the_imports_saw(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: os.environ.get("CUDA_VISIBLE_DEVICES") != "")
    is_torch_cuda_available.cache_clear()
    try:
        assert is_torch_cuda_available()
        hide_gpus()
        assert not is_torch_cuda_available()
    finally:
        is_torch_cuda_available.cache_clear()


def test_a_worker_of_predict_hides_the_gpus_unless_ray_gave_it_one(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers.utils.import_utils")
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=str))
    monkeypatch.setattr(workers, "ChunkPredictor", lambda *_: lambda rows: os.environ["CUDA_VISIBLE_DEVICES"])
    for given, visible in (([3], "3"), ([], "")):
        monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "3"})
        monkeypatch.setattr(ray, "get_gpu_ids", given.copy)
        assert (
            workers.RemotePredictor(workers.WorkerSpec(tmp_path, "", None, None), [])._predict([]) == visible
        )

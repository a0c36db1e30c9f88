"""A trial takes only the measurements of a GPU with as much memory as its own."""

from types import SimpleNamespace

import pytest
import torch

from trials.spec import MemoryHint, MemorySpec, Settings, TrialSpec
from trials.training.callbacks.run_metadata import device_kind
from trials.training.setup.trainer import batching_options

FINDINGS = {"probe": {"512": {"fail": 8}}}


@pytest.mark.parametrize(("gib", "findings"), [(40, FINDINGS), (80, None)])
def test_two_sizes_of_one_name_share_no_measurement(monkeypatch, gib, findings):
    gpu = SimpleNamespace(total_memory=40 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    memory = MemorySpec(known={device_kind(torch.device("cuda")): MemoryHint(FINDINGS, True)})
    gpu.total_memory = gib * 2**30
    spec = TrialSpec("script:build", Settings({}), None, "loss", "minimize", "", "", memory, gpus=1)
    assert batching_options(spec, None)["findings"] == findings

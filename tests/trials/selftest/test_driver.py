"""Runs the driver's check against a stand-in for nvidia-smi, and for the functions of torch.cuda."""

import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch

from trials.selftest.checks import driver
from trials.selftest.results import Machine


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv(driver.LOGICAL_GPUS, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("The driver is too old")))


@pytest.fixture
def two_gpus(monkeypatch):
    answers = {"init": None, "device_count": 2, "mem_get_info": (7, 8), "get_device_name": "T4"}
    for name, answer in (answers | {"is_bf16_supported": False}).items():
        function = getattr(torch.cuda, name) if name != "init" else bool
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(function, return_value=answer))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)


def nvidia_smi(folder, says, status=0):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{says}'\nexit {status}\n")
    (folder / "nvidia-smi").chmod(0o755)


def test_a_gpu_that_torch_cannot_use_fails_unless_it_is_hidden(tmp_path, monkeypatch):
    nvidia_smi(tmp_path, "470.82")
    result, machine = driver.check_driver(expects_gpu=False)
    assert (result.status, machine, result.figures["driver"]) == ("failed", Machine(), "470.82")
    assert "The driver is too old" in result.detail and "Install a CUDA build" in result.advice
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert driver.check_driver(expects_gpu=False)[0].status == "passed"


def test_a_gpu_that_only_ray_lists_fails_unless_it_is_logical(monkeypatch):
    assert driver.check_driver(expects_gpu=True)[0].status == "failed"
    monkeypatch.setenv(driver.LOGICAL_GPUS, "1")
    assert driver.check_driver(expects_gpu=True)[0].status == "passed"


def test_a_driver_that_does_not_answer_fails_unless_the_gpus_are_hidden(tmp_path, monkeypatch):
    nvidia_smi(tmp_path, "Driver/library version mismatch", status=18)
    result, _ = driver.check_driver(expects_gpu=False)
    assert result.status == "failed" and "version mismatch" in result.detail
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert driver.check_driver(expects_gpu=False)[0].status == "passed"


def test_an_old_library_fails_and_a_vendors_build_of_the_oldest_passes(monkeypatch):
    versions = {"torch": "2.11.0a0+nv", "transformers": "5.9.0", "accelerate": "1.16.0"}
    monkeypatch.setattr(driver, "version", versions.get)
    result, _ = driver.check_driver(expects_gpu=False)
    assert (result.status, result.advice) == ("failed", "Install transformers 5.17 or later")


def test_the_oldest_versions_are_the_projects():
    needed = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"][
        "dependencies"
    ]
    assert {f"{name}>={oldest}" for name, oldest in driver.OLDEST.items()} <= {
        each.split(",")[0] for each in needed
    }


def test_the_gpus_keep_the_names_that_ray_gave_them(two_gpus, monkeypatch):
    assert driver.check_driver(expects_gpu=True)[1] == Machine(("0", "1"), "T4", 7, has_bf16=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    result, machine = driver.check_driver(expects_gpu=True)
    assert (result.status, machine.gpus) == ("passed", ("3", "5"))


def test_a_gpu_that_multiplies_wrongly_fails(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor + (device == "cuda:1"))
    result, machine = driver.check_driver(expects_gpu=False)
    assert (result.status, machine.gpus) == ("failed", ()) and "on cuda:1 differs" in result.detail

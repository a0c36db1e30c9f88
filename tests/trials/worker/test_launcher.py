"""Takes both paths by which a GPU trial starts, on the CPU and with logical GPUs."""

import contextlib
import ctypes
import multiprocessing
import os
import shutil
import subprocess
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.trials.worker.support import run_job
from trials.spec import Assignment, Settings, TrialSpec
from trials.worker import fork_server, private_cuda, process
from trials.worker.commands import Commands
from trials.worker.frozen.device import LOGICAL_GPUS
from trials.worker.process import Launcher

VISIBLE, NVML = private_cuda.VISIBLE_DEVICES, "PYTORCH_NVML_BASED_CUDA_CHECK"
DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""
pytestmark = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="other tests may have started CUDA")


@pytest.fixture
def launcher(monkeypatch):
    monkeypatch.setenv(LOGICAL_GPUS, "1")
    monkeypatch.delenv(VISIBLE, raising=False)
    monkeypatch.delenv(NVML, raising=False)
    with contextlib.closing(Launcher()) as launcher:
        yield launcher
    monkeypatch.undo()
    private_cuda.check_imports()


def obstacle():
    private_cuda.check_imports()
    return private_cuda.obstacle()


def spares():
    return [each for each in psutil.Process().children() if "spawn_main" in " ".join(each.cmdline())]


def test_gpu_jobs_are_forked_and_each_gets_its_own_card(launcher, tmp_path):
    with fork_server.opened():
        for name, card in (("first", "1"), ("second", "0"), ("third", None)):
            seen, _, log = run_job(launcher, tmp_path / name, {VISIBLE: card} if card else {})
            assert seen == {VISIBLE: card, NVML: None, "is_forked": True}
            assert "spare" not in log and not spares()
    assert VISIBLE not in os.environ


@pytest.mark.parametrize(
    ("variables", "started_with"),
    [({"HF_HOME": "/cache", "OWN": 1}, {"HF_HOME": "/cache"}), ({"OWN": 1}, None)],
)
def test_a_scripts_variable_that_libraries_read_gets_a_process_that_starts_with_it(
    monkeypatch, variables, started_with
):
    started = []

    def start(is_spare, connection, pipe, environment):
        started.append(environment if is_spare else None)
        return SimpleNamespace(pid=None)

    monkeypatch.setattr(process, "_start", start)
    settings = Settings({"script": {"env": variables}})
    Launcher().launch(Assignment("train", TrialSpec("train.py", settings, None, "loss", "minimize", "", "")))
    assert started[0] == started_with


@pytest.mark.slow
def test_imports_that_have_started_cuda_give_way_to_a_spare_process(launcher, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "_cached_device_count", 0)
            stack.enter_context(fork_server.opened())
        seen, _, log = run_job(launcher, tmp_path / "first", {VISIBLE: "1"})
        assert seen == {VISIBLE: "1", NVML: None, "is_forked": False}
        assert "a spare process, and not a fork: an import has started CUDA in torch" in log
        (waiting,) = spares()
        assert run_job(launcher, tmp_path / "second", {VISIBLE: "1"})[0] == seen
        assert not waiting.is_running()  # It has run that job.
        assert run_job(launcher, tmp_path / "cpu", {}, gpus=0)[0]["is_forked"]
        assert run_job(launcher, tmp_path / "other card", {VISIBLE: "0"})[0] == seen | {VISIBLE: "0"}
    launcher.close()
    assert not spares()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")
def test_the_driver_itself_is_asked_whether_it_has_started(launcher, tmp_path, monkeypatch):
    library = str(tmp_path / "driver.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=DRIVER, text=True, check=True)
    monkeypatch.setattr(private_cuda, "_DRIVER", library)
    assert obstacle() is None
    driver = ctypes.CDLL(library)
    assert obstacle() is None
    driver.cuInit(0)
    assert obstacle() == "an import has started CUDA's driver"


def test_imports_that_saw_no_gpu_or_another_makers_are_not_trusted(launcher, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    for visible, is_hidden in (("0,1", False), ("GPU-8f", False), ("", True), ("-1", True)):
        monkeypatch.setenv(VISIBLE, visible)
        assert ("hid every GPU" in str(obstacle())) == is_hidden
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "only NVIDIA's" in obstacle()


def test_asking_for_a_gpu_during_the_imports_does_not_reach_cuda(launcher, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 2)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: asked.append(1) or 2, raising=False)
    with private_cuda.left_unstarted():
        assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    assert not asked and obstacle() is None
    assert torch.cuda.is_available() and asked


def test_a_job_reads_its_latest_share_and_then_its_interruption():
    theirs, ours = multiprocessing.Pipe(duplex=False)
    commands = Commands(theirs, 0.25)
    assert (commands.share(), commands.is_interrupted()) == (0.25, False)
    ours.send(0.5)
    ours.send(0.75)
    assert (commands.is_interrupted(), commands.share()) == (False, 0.75)
    ours.send(1.0)
    ours.close()
    assert (commands.share(), commands.is_interrupted()) == (1.0, True)

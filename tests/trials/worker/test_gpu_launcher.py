"""Forks trials onto a real GPU. It needs the whole project: `pytest -m gpu tests/trials/worker`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

# It runs in a new interpreter, because this one has started CUDA.
PROGRAM = """
import contextlib, os, pathlib, sys
from tests.trials.worker.support import run_job
from trials.records import Started
from trials.worker import fork_server
from trials.worker.process import Launcher

folder, starts_cuda = pathlib.Path(sys.argv[1]), sys.argv[2] == "True"
if starts_cuda:
    import torch
    torch.cuda.is_available()
card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
with fork_server.opened(), contextlib.closing(Launcher()) as launcher:
    for name in ("first", "second"):
        _, records, log = run_job(launcher, folder / name, card)
        assert [each.facts["device"] != "cpu" for each in records if isinstance(each, Started)] == [True]
        assert ("spare process" in log) == starts_cuda, log
"""


@pytest.mark.parametrize("starts_cuda", [False, True])
def test_a_trial_trains_on_the_gpu_and_is_forked_unless_cuda_has_started(tmp_path, starts_cuda):
    command = [sys.executable, "-c", PROGRAM, str(tmp_path), str(starts_cuda)]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.trials.batching.support import Squeeze, first_times, make_trainer, over
from trials.batching import BatchCollapsed
from trials.batching.memory import oom
from trials.batching.memory.oom import ErrorKind, classify

NVML = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":830'
CUDNN = "Unable to find a valid cuDNN algorithm to run convolution"
CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
WORDINGS = {
    ErrorKind.OUT_OF_MEMORY: [
        "CUDA out of memory. Tried to allocate 20.00 MiB",
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "HIP out of memory.",
        "MPS backend out of memory (MPS allocated: 9 GB)",
        "XPU out of memory.",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
        "DefaultCPUAllocator: not enough memory",
        "std::bad_alloc",
    ],
    ErrorKind.SUSPECTED: [CUBLAS, "CUBLAS_STATUS_NOT_INITIALIZED", "CUDNN_STATUS_NOT_SUPPORTED", CUDNN, NVML],
    ErrorKind.NEEDS_RESTART: [
        "NCCL error: ncclUnhandledCudaError. Cuda failure 2 'out of memory'",
        "Task was killed due to the node running low on memory.",
    ],
    ErrorKind.POISONED: [
        "CUDA error: device-side assert triggered",
        "CUDA error: an illegal memory access was encountered",
        "CUDA error: unspecified launch failure",
        "CUDA error: misaligned address",
        "CUDA error: uncorrectable ECC error encountered",
        "CUDA out of memory, after an illegal memory access",
    ],
    None: ["shape mismatch", "index out of range in self", "the label 'out of memory' is unknown"],
}


@pytest.mark.parametrize("recase", [str, str.upper, str.lower])
@pytest.mark.parametrize(("fault", "text"), [(f, text) for f, texts in WORDINGS.items() for text in texts])
def test_wordings(fault, text, recase):
    assert classify(RuntimeError(recase(text))) is fault


@pytest.mark.parametrize("cause", [MemoryError(), torch.OutOfMemoryError("?")])
def test_types_count_anywhere_in_the_chain(cause):
    wrapper = ValueError("the model failed")
    wrapper.__cause__ = cause
    assert classify(cause) is classify(wrapper) is ErrorKind.OUT_OF_MEMORY


def test_the_mps_wording_shrinks_the_pass(tmp_path):
    trainer = make_trainer(tmp_path)
    Squeeze(trainer, first_times(1), message="MPS backend out of memory", from_step=3)
    trainer.train()
    assert trainer.settled_batch_size < 16
    assert trainer.state.global_step == 10


def test_the_mig_assertion_is_retried_and_its_text_kept(tmp_path):
    trainer = make_trainer(tmp_path, min_batch_size=8)
    squeeze = Squeeze(trainer, over(4), message=NVML)
    with pytest.raises(BatchCollapsed, match=r"only 4 rows fit.*NVML_SUCCESS == r"):
        trainer.train()
    assert squeeze.raised < 10


def test_a_cudnn_failure_above_16_settles_at_16(tmp_path):
    trainer = make_trainer(tmp_path, args={"per_device_train_batch_size": 64})
    Squeeze(trainer, over(16), message=CUDNN)
    trainer.train()
    assert trainer.settled_batch_size == 16


@pytest.mark.parametrize("from_step", [0, 2])
def test_a_cudnn_failure_at_every_size_is_an_error_not_a_collapse(tmp_path, from_step):
    trainer = make_trainer(tmp_path)
    Squeeze(trainer, over(0), message=CUDNN, from_step=from_step)
    with pytest.raises(RuntimeError, match="cuDNN algorithm"):
        trainer.train()


def test_a_cublas_failure_on_a_broken_device_is_not_retried(tmp_path, monkeypatch):
    monkeypatch.setattr(oom, "device_works", lambda device: False)
    trainer = make_trainer(tmp_path)
    squeeze = Squeeze(trainer, over(4), message=CUBLAS, from_step=2)
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS_ALLOC_FAILED"):
        trainer.train()
    assert (squeeze.raised, trainer.settled_batch_size) == (1, 16)


@pytest.mark.parametrize("from_step", [0, 2])
@pytest.mark.parametrize("message", ["shape mismatch", "CUDA error: device-side assert triggered"])
def test_any_other_error_fails_at_once(tmp_path, message, from_step):
    trainer = make_trainer(tmp_path)
    squeeze = Squeeze(trainer, over(0), message=message, from_step=from_step)
    with pytest.raises(RuntimeError, match=message):
        trainer.train()
    assert (squeeze.raised, trainer.oom_count) == (1, 0)


def test_an_oom_that_the_caller_is_handling_is_not_blamed(tmp_path):
    trainer = make_trainer(tmp_path)
    Squeeze(trainer, over(0), message="shape mismatch")
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(RuntimeError, match="shape mismatch"):
            trainer.train()


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA bounds mapped memory only on Linux")
def test_a_real_allocator_failure_leaves_the_weights_exact(tmp_path):
    command = [sys.executable, "-m", "tests.trials.batching.starved_run", str(tmp_path)]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert run.returncode == 0, run.stderr
    settled, gap, cause = run.stdout.splitlines()[-1].split(maxsplit=2)
    assert 0 < int(settled) < 64
    assert float(gap) < 1e-5
    assert "DefaultCPUAllocator" in cause

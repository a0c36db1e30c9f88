import sys

import psutil
import pytest
import torch

from tests.trials.batching.ranks import in_processes
from tests.trials.batching.support import (
    OomInjector,
    build_model,
    first_times,
    make_rows,
    make_trainer,
    over,
    trained_stock,
    weight_gap,
)
from trials.batching import BatchCollapsed
from trials.batching.memory import oom
from trials.batching.memory.oom import ErrorKind, classify

NVML = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":830'
CUDNN = "Unable to find a valid cuDNN algorithm to run convolution"
CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
MESSAGES = {
    ErrorKind.OUT_OF_MEMORY: [
        "CUDA out of memory. Tried to allocate 20.00 MiB",
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "HIP out of memory.",
        "HIP error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "Triton Error [HIP]:  Code: 2, Messsage: out of memory",
        "cuMemAlloc failed: CUDA_ERROR_OUT_OF_MEMORY",
        "hipErrorOutOfMemory",
        "cudaErrorMemoryAllocation",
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
@pytest.mark.parametrize(("kind", "text"), [(f, text) for f, texts in MESSAGES.items() for text in texts])
def test_messages(kind, text, recase):
    assert classify(RuntimeError(recase(text))) is kind


@pytest.mark.parametrize("cause", [MemoryError(), torch.OutOfMemoryError("?")])
def test_types_count_anywhere_in_the_chain(cause):
    wrapper = ValueError("the model failed")
    wrapper.__cause__ = cause
    assert classify(cause) is classify(wrapper) is ErrorKind.OUT_OF_MEMORY


@pytest.mark.parametrize(
    "message", ["MPS backend out of memory", "Triton Error [CUDA]: out of memory", "HIP error: out of memory"]
)
def test_another_backends_message_shrinks_the_micro_batch(tmp_path, message):
    trainer = make_trainer(tmp_path)
    OomInjector(trainer, first_times(1), message=message, from_step=3)
    trainer.train()
    assert trainer.settled_batch_size < 16
    assert trainer.state.global_step == 10


def test_the_mig_assertion_is_retried_and_its_text_kept(tmp_path):
    trainer = make_trainer(tmp_path, min_batch_size=8)
    injector = OomInjector(trainer, over(4), message=NVML)
    with pytest.raises(BatchCollapsed, match=r"only 4 rows fit.*NVML_SUCCESS == r"):
        trainer.train()
    assert injector.raised < 10


def test_a_cudnn_failure_above_16_settles_at_16(tmp_path):
    trainer = make_trainer(tmp_path, args={"per_device_train_batch_size": 64})
    OomInjector(trainer, over(16), message=CUDNN)
    trainer.train()
    assert trainer.settled_batch_size == 16


@pytest.mark.parametrize("from_step", [0, 2])
def test_a_cudnn_failure_at_every_size_is_an_error_not_a_collapse(tmp_path, from_step):
    trainer = make_trainer(tmp_path)
    OomInjector(trainer, over(0), message=CUDNN, from_step=from_step)
    with pytest.raises(RuntimeError, match="cuDNN algorithm"):
        trainer.train()


def test_a_cublas_failure_on_a_broken_device_is_not_retried(tmp_path, monkeypatch):
    monkeypatch.setattr(oom, "device_works", lambda device: False)
    trainer = make_trainer(tmp_path)
    injector = OomInjector(trainer, over(4), message=CUBLAS, from_step=2)
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS_ALLOC_FAILED"):
        trainer.train()
    assert (injector.raised, trainer.settled_batch_size) == (1, 16)


@pytest.mark.parametrize("from_step", [0, 2])
@pytest.mark.parametrize("message", ["shape mismatch", "CUDA error: device-side assert triggered"])
def test_any_other_error_fails_at_once(tmp_path, message, from_step):
    trainer = make_trainer(tmp_path)
    injector = OomInjector(trainer, over(0), message=message, from_step=from_step)
    with pytest.raises(RuntimeError, match=message):
        trainer.train()
    assert (injector.raised, trainer.oom_count) == (1, 0)


def test_an_oom_that_the_caller_is_handling_is_not_blamed(tmp_path):
    trainer = make_trainer(tmp_path)
    OomInjector(trainer, over(0), message="shape mismatch")
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(RuntimeError, match="shape mismatch"):
            trainer.train()


def wide_vocabulary():
    """A whole batch's logits take 64 * 32 * 5,000 * 4 bytes, or 41 MB, several times over."""
    model = build_model("llama", vocab_size=5_000)
    rows = make_rows("llama", 200, lengths=(24, 32))
    return {"model": model, "rows": rows, "args": {"per_device_train_batch_size": 64}}


def train_under_a_process_limit(index, folder):
    import resource

    torch.backends.mkldnn.enabled = False  # It has its own message for a failed allocation.
    stock = trained_stock(folder, **wide_vocabulary())  # This also starts the threads, whose stacks count.
    trainer = make_trainer(folder, **wide_vocabulary())
    allowance = psutil.Process().memory_info().data + 75_000_000
    resource.setrlimit(resource.RLIMIT_DATA, (allowance, resource.RLIM_INFINITY))
    trainer.train()
    return trainer.settled_batch_size, weight_gap(stock, trainer), trainer._oom_guard.last_failure.text


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA bounds mapped memory only on Linux")
def test_a_real_allocator_failure_leaves_the_weights_exact(tmp_path):
    [(settled, gap, cause)] = in_processes(1, train_under_a_process_limit, tmp_path)
    assert 0 < settled < 64
    assert gap < 1e-5
    assert "DefaultCPUAllocator" in cause

"""Watches real processes that hang, or that work for long in each way that a job can."""

import contextlib
import ctypes
import multiprocessing
import os
import selectors
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
from filelock import FileLock
from huggingface_hub import constants
from tqdm.auto import tqdm
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

from trials.inference.batcher import oom_guard_for
from trials.spec import Settings, TrialSpec
from trials.worker.entrypoint import _die_with_parent
from trials.worker.stalls import watchdog
from trials.worker.stalls.ending import stalled
from trials.worker.stalls.heartbeat import Heartbeat
from trials.worker.stalls.watchdog import Silence, Watchdog

STALL_SECONDS = 3
FORK = multiprocessing.get_context("fork")


def sleeps(folder):
    time.sleep(1000)


def holds_the_gil(folder):
    while True:  # A signal ends the sleep.
        ctypes.PyDLL(None).sleep(1000)


def prints_for_ever(folder):
    with (folder / "log").open("w", buffering=1) as log:
        while True:
            print("waiting for the server " * 20, file=log)
            time.sleep(0.01)


def is_stopped(folder):
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(1000)


def waits_for_a_loader(folder):
    loader = FORK.Process(target=sleeps, args=(folder,))
    loader.start()
    loader.join()


def evaluates(folder):
    guard = oom_guard_for(SimpleNamespace(device=torch.device("cpu")), None)
    while True:
        guard.run(lambda: time.sleep(0.2))


def generates(folder):
    torch.set_num_threads(1)  # A fork has none of its parent's threads.
    model = GPT2LMHeadModel(GPT2Config(vocab_size=2, n_embd=2, n_layer=1, n_head=1))
    model.register_forward_hook(lambda *_: time.sleep(0.5))
    model.generate(torch.tensor([[1]]), max_new_tokens=1000)


def loops_over_batches(folder):
    for _ in torch.utils.data.DataLoader(range(10_000)):
        time.sleep(0.2)


def loops_over_texts(folder):
    tokenizer = ByT5Tokenizer()
    while tokenizer("a text"):
        time.sleep(0.2)


def iterates_a_hidden_bar(folder):
    for _ in tqdm(range(10_000), disable=True):
        time.sleep(0.2)


def updates_a_hidden_bar(folder):
    bar = tqdm(disable=True)
    while True:
        bar.update(1)
        time.sleep(0.2)


def downloads_in_a_child(folder):
    os.system(f"while :; do head -c 100000 /dev/zero >> {folder}/file; sleep 0.2; done")


def waits_for_a_download(folder):
    with FileLock(folder / "lock"):
        FileLock(folder / "lock").acquire(timeout=1000)


HANGS = [sleeps, holds_the_gil, prints_for_ever, is_stopped, waits_for_a_loader]
WORKS = [evaluates, iterates_a_hidden_bar, updates_a_hidden_bar, downloads_in_a_child, waits_for_a_download]
WORKS += [generates, loops_over_batches, loops_over_texts]


def job(work, pipe, folder):
    os.setpgid(0, 0)
    Heartbeat(pipe).start()
    work(folder)


def stacks_once_stalled(dog, download):
    """Returns None if the process is left alone for twice the limit."""
    until = time.monotonic() + 2 * STALL_SECONDS + 1
    while time.monotonic() < until:
        time.sleep(0.2)
        download.touch()
        if not dog.has_progressed() and dog.is_stalled():
            return dog.stacks()
    return None


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    download = tmp_path_factory.mktemp("hub") / "models--a--b" / "blobs" / "weights.incomplete"
    download.parent.mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(
            constants, "HF_HUB_CACHE", str(download.parents[2])
        )
        dogs = {}
        for work in [*HANGS, *WORKS]:
            folder, (ours, theirs) = tmp_path_factory.mktemp("job"), multiprocessing.Pipe()
            process = FORK.Process(target=job, args=(work, theirs, folder))
            process.start()
            stack.callback(process.join)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            assert ours.poll(60)
            dogs[work] = Watchdog(process.pid, ours, folder / "log", STALL_SECONDS)
        with ThreadPoolExecutor(len(dogs)) as threads:
            stacks = threads.map(lambda dog: stacks_once_stalled(dog, download), dogs.values())
            return dict(zip(dogs, stacks, strict=True))


@pytest.mark.parametrize("work", HANGS)
def test_a_hang_is_noticed_and_placed_in_the_users_code(found, work):
    spec = TrialSpec("script:build", Settings({}), None, "loss", "minimize", "", "", stall_seconds=3)
    ended = stalled(spec, found[work])
    assert ended.fault == "crash"
    assert f"for 3 seconds (recovery.stall_seconds) in {work.__name__} (test_stalls.py:" in ended.reason


def test_a_data_loaders_worker_gives_its_stack_too(found):
    assert "in sleeps" in found[waits_for_a_loader].partition("\nProcess ")[2]


def test_a_job_that_waits_in_a_library_is_placed_in_its_worker_and_never_in_what_forked_it():
    def stack(*files):
        frames = (f'  File "{file}", line 1 in run\n' for file in files)
        return f"Process 1:\nCurrent thread 0x1 (most recent call first):\n{''.join(frames)}"

    spec = TrialSpec("script:build", Settings({}), None, "loss", "minimize", "", "")
    job = [selectors.__file__, multiprocessing.process.__file__, "/app/driver.py"]
    assert stalled(spec, stack(*job)).cause.endswith("in run (selectors.py:1)")
    assert stalled(spec, f"{stack(*job)}\n{stack('/app/rows.py', *job)}").cause.endswith("in run (rows.py:1)")


@pytest.mark.parametrize("work", WORKS)
def test_long_work_is_spared(found, work, tmp_path):
    if work is downloads_in_a_child and not counts_writes(tmp_path):
        pytest.skip("the kernel counts no writes to this file system")
    assert found[work] is None


def counts_writes(folder):
    if sys.platform != "linux":
        return False
    before = psutil.Process().io_counters().write_bytes
    (folder / "file").write_bytes(bytes(100_000))
    return psutil.Process().io_counters().write_bytes > before


def test_a_suspended_watcher_blames_nobody_for_its_own_pause(monkeypatch):
    times = iter([0, 1, 2, 5000])
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=times.__next__))
    silence = Silence()
    assert [silence.tick() for _ in range(3)] == [1, 2, 2 + watchdog.MAX_TICK_SECONDS]


def orphan(pipe):
    os.setpgid(0, 0)
    _die_with_parent()
    pipe.send(os.getpid())
    holds_the_gil(None)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux sends the signal itself")
def test_a_job_that_holds_the_gil_dies_with_its_parent():
    def parent(pipe):
        FORK.Process(target=orphan, args=(pipe,)).start()
        time.sleep(1000)

    ours, theirs = multiprocessing.Pipe()
    process = FORK.Process(target=parent, args=(theirs,))
    process.start()
    theirs.close()
    ours.recv()
    time.sleep(0.2)
    process.kill()
    assert ours.poll(60)
    with pytest.raises(EOFError):
        ours.recv()

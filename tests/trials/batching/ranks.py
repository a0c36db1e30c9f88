"""Runs a function on every rank of a team, in real processes on loopback."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
from types import SimpleNamespace

from torch.distributed import TCPStore

from trials.batching.team import Team

HANG_SECONDS = 120
# The server imports these once, and every rank is forked from it.
_CONTEXT = multiprocessing.get_context("forkserver")
_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")]
_CONTEXT.set_forkserver_preload([__name__, "tests.trials.batching.losses", "pytest", *_MODELS])


def on_ranks(size, work, *args, device="cpu", **kwargs):
    """Each rank's `work(team, *args, **kwargs)`, or its error, or None if it died.

    No rank leaves before all have answered, so that none is freed from a hang by another's exit.
    """
    pipes, processes = [], []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            place = rank, size, listener.getsockname()[1], listener if rank == 0 else None, device
            processes.append(_CONTEXT.Process(target=_run_rank, args=(place, theirs, work, args, kwargs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
    try:
        return [_answer(pipe) for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _answer(pipe):
    assert pipe.poll(HANG_SECONDS), "a rank hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return None


def _run_rank(place, pipe, work, args, kwargs):
    rank, size, port, listener, device = place
    gc.freeze()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if device == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        os.environ.update(CUDA_VISIBLE_DEVICES=visible[rank], NCCL_SOCKET_IFNAME="lo")
    store = TCPStore("127.0.0.1", port, size, rank == 0, master_listen_fd=listener and listener.detach())
    team = Team(rank, size, store, device)
    try:
        answer = work(team, *args, **kwargs)
    except Exception as error:
        answer = error
    pipe.send_bytes(pickle.dumps(answer))
    pipe.poll(None)


def outcome(trainer, **more):
    """What `weight_gap` and `logged` read from a Trainer, and its sizes."""
    names = "settled_batch_size", "oom_count", "peak_memory_mb", "exactness"
    return SimpleNamespace(
        model=_Weights({name: each.cpu() for name, each in trainer.model.state_dict().items()}),
        state=SimpleNamespace(log_history=trainer.state.log_history),
        **{name: getattr(trainer, name) for name in names},
        **more,
    )


class _Weights(dict):
    def state_dict(self):
        return self

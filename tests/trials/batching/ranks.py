"""Runs a function in real processes, such as the ranks of a team on loopback."""

import atexit
import multiprocessing
import pickle
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

from torch.distributed import TCPStore

from trials.batching.team import Team

# A team that is freed closes its sockets, which would wake a rank that hangs.
_TEAMS = []


def on_ranks(size, work, *args, device="cpu", **kwargs):
    """Returns each rank's `work(team, *args, **kwargs)`, or its error, or None if it died."""
    return _request(size, partial(_as_rank, size, device, work, args, kwargs), device)


def in_processes(count, work, *args):
    """Returns each new process's `work(index, *args)`, and raises the first error."""
    answers = _request(count, partial(_as_process, work, args), "cpu")
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers


def _as_rank(size, device, work, args, kwargs, rank, listener):
    port, listener_fd = listener.getsockname()[1], listener.detach() if rank == 0 else None
    store = TCPStore("127.0.0.1", port, size, rank == 0, master_listen_fd=listener_fd)
    _TEAMS.append((store, team := Team(rank, size, store, device)))
    return work(team, *args, **kwargs)


def _as_process(work, args, index, listener):
    return work(index, *args)


def _request(count, call, device):
    connection = _server(device)
    try:
        connection.send((count, pickle.dumps(call)))
        answers = connection.recv()
    except BaseException:  # The next test must not read this one's late answer.
        connection.close()
        _server.cache_clear()
        raise
    assert answers is not None, "a process hangs"
    return [pickle.loads(answer) for answer in answers]


@cache
def _server(device):
    """Starts a fork server of these tests' own, because trials configure the one of `multiprocessing`."""
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-m", "tests.trials.batching.fork_server", str(theirs.fileno()), device]
    with theirs:
        server = subprocess.Popen(command, cwd=Path(__file__).parents[3], pass_fds=[theirs.fileno()])
    atexit.register(server.kill)
    return ours


def outcome(trainer, **more):
    """Returns a Trainer's sizes, and what `weight_gap` and `logged` read from it."""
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

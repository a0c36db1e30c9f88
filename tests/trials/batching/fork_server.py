"""Imports torch and transformers once, and forks the processes that the tests ask for in `ranks.py`.

It hides the libraries that only sweeps need, so every forked test also shows that the core runs without them.
"""

import gc
import importlib
import multiprocessing
import os
import pickle
import socket
import sys
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory

HIDDEN = ("ray", "mlflow", "datasets", "optuna", "pyarrow", "sklearn", "scipy", "pandas", "peft", "pydantic")
HANG_SECONDS = 120
_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")]


def serve(connection, device):
    sys.modules.update(dict.fromkeys(HIDDEN))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    for name in ("pytest", "tests.trials.batching.losses", *_MODELS):
        importlib.import_module(name)
    if device == "cpu":  # On CUDA, anything more might start the driver, which does not survive a fork.
        _warm_up()
    gc.freeze()
    while True:
        try:
            count, call = connection.recv()
        except EOFError:
            return
        connection.send(_fork(count, call, device))


def _warm_up():
    from tests.trials.batching.support import build_model
    from trials.batching.sizing import size_finder

    size_finder.TRANSIENT_OOM_SECONDS = 0
    with TemporaryDirectory() as folder:
        build_model("bert").save_pretrained(folder)  # The first save compiles a thousand patterns.


def _fork(count, call, device):
    """Returns each process's pickled answer. None ends early, so that no exit frees another from a hang."""
    context = multiprocessing.get_context("fork")
    pipes, processes = [], []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for index in range(count):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            processes.append(context.Process(target=_run, args=(index, listener, call, device, ours, theirs)))
            processes[-1].start()
            theirs.close()
    try:
        return [_answer(pipe) for pipe in pipes]
    except TimeoutError:
        return None
    finally:
        for process in processes:
            process.kill()
            process.join()


def _answer(pipe):
    if not pipe.poll(HANG_SECONDS):
        raise TimeoutError
    try:
        return pipe.recv_bytes()
    except EOFError:
        return pickle.dumps(None)


def _run(index, listener, call, device, servers_end, pipe):
    servers_end.close()
    if device == "cuda":  # This must come before unpickling, which imports a test file that asks for GPUs.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        os.environ.update(CUDA_VISIBLE_DEVICES=visible[index], NCCL_SOCKET_IFNAME="lo")
    try:
        answer = pickle.loads(call)(index, listener)
    except Exception as error:
        answer = error
    pipe.send_bytes(pickle.dumps(answer))
    pipe.poll(None)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2])

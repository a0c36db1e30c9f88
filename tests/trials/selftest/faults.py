"""Holds checks that misbehave. It imports little, so that a process for one starts at once."""

import os
import signal
import sys
import time

from trials.selftest.child import Child

_CHILDREN = []


def _poison():
    os.environ["DEVICE"] = "poisoned"
    print("its last words", flush=True)


def raises():
    _poison()
    raise RuntimeError("device-side assert\n  triggered")


def crashes():
    _poison()
    os.kill(os.getpid(), signal.SIGKILL)


def exits():
    _poison()
    sys.exit(3)


def kills_the_server():
    _poison()
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def start_a_sleeper():
    _CHILDREN.append(child := Child())
    pid = child.call(os.getpid)
    child.submit(time.sleep, 600)
    return pid


def hangs(pid_file):
    pid_file.write_text(str(start_a_sleeper()))
    time.sleep(600)


def state():
    return os.environ.get("DEVICE", "clean"), os.environ["CUDA_VISIBLE_DEVICES"]

"""The suite goes on whatever a check does, and sizes its work for the machine."""

import os
import signal
import time
from contextlib import closing

import psutil
import pytest

from tests.trials.selftest import faults
from trials.selftest import isolation, suite, workloads
from trials.selftest.child import Child
from trials.selftest.results import Machine, Result
from trials.selftest.training import build_model
from trials.selftest.workloads import GB


@pytest.fixture
def isolated(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "_PRELOADED", ())
    with closing(isolation.Isolation(tmp_path)) as isolated:
        yield isolated


def run(isolated, function, *args, seconds=60, gpus=None):
    return isolated.run(f"{faults.__name__}:{function}", *args, seconds=seconds, gpus=gpus, advice="Mend it")


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        ("raises", "RuntimeError: device-side assert triggered"),
        ("crashes", "its process was killed by SIGKILL"),
        ("exits", "its process exited with status 3"),
        ("kills_the_server", "its process was killed by SIGKILL"),
    ],
)
def test_a_fault_is_a_failure_with_its_output_and_the_next_check_starts_clean(
    isolated, method, fault, detail
):
    isolated.method = method
    result = run(isolated, fault)
    assert (result.status, result.detail, result.advice) == ("failed", detail, "Mend it")
    assert "its last words" in result.log
    assert run(isolated, "state", gpus=["3"]) == ("clean", "3")


def test_a_check_that_hangs_is_ended_with_its_children(isolated, tmp_path):
    assert run(isolated, "hangs", tmp_path / "pid", seconds=3).detail == "it did not end within 3 s"
    assert has_ended(int((tmp_path / "pid").read_text()))
    assert run(isolated, "state", gpus=[]) == ("clean", "")


def has_ended(pid):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_child_ends_with_a_parent_that_was_killed():
    with Child() as parent:
        sleeper = parent.call(faults.start_a_sleeper)
        os.kill(parent.call(os.getpid), signal.SIGKILL)
        assert has_ended(sleeper)


def test_libraries_that_cannot_be_imported_fail_every_check(isolated, monkeypatch):
    monkeypatch.setattr(isolation, "_PRELOADED", ("no_such_library",))
    results = [row.result for row in suite.run_suite(isolated) if row.result.status != "skipped"]
    assert len(results) > 10
    assert all(each.status == "failed" and "no_such_library" in each.detail for each in results)


class ScriptedIsolation:
    """Has two GPUs, which only a process that was started by one of `working_methods` can use."""

    def __init__(self, *working_methods):
        self.method, self.calls, self._working = "fork", [], working_methods

    def run(self, function, *args, gpus, **_):
        if function.endswith("check_driver"):
            works = self.method in self._working
            return (Result("passed", ""), Machine(("4", "5"), "T4")) if works else Result("failed", "")
        self.calls.append((self.method, gpus))
        return Result("failed" if "recovery" in function else "passed", "")


@pytest.mark.parametrize(
    ("working", "device", "call"),
    [(["fork"], "T4", ("fork", ("4",))), (["spawn"], "T4", ("spawn", ("4",))), ([], "CPU", ("fork", ()))],
)
def test_checks_are_spawned_where_a_fork_cannot_use_the_gpu(working, device, call):
    scripted = ScriptedIsolation(*working)
    rows = list(suite.run_suite(scripted, host="node"))
    assert {(row.host, row.device) for row in rows} == {("node", device)}
    assert set(scripted.calls) == {call}
    statuses = {row.check: row.result.status for row in rows}
    assert statuses["NCCL"] == ("passed" if working else "skipped")
    assert (statuses["recovery, classifier, fp32"], statuses["steps, classifier"]) == ("failed", "passed")


def test_a_gpu_gets_models_of_real_sizes_if_they_fit():
    large, small = (Machine(("0",), free_bytes=size * GB) for size in (80, 8))
    models = [build_model(each(large), "meta") for each in (workloads.classifier, workloads.language_model)]
    assert [round(each.num_parameters() / 1e6) for each in models] == [109, 494]
    skipped = [check.name for check in suite.checks_for(small) if check.why_skipped == workloads.NO_ROOM]
    assert skipped == [check.name for check in suite.checks_for(large) if "language model" in check.name]

"""Runs a cluster and an MLflow server behind a proxy, and keeps the count of faults and failed checks."""

import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tests.end_to_end.cluster import Cluster
from tests.end_to_end.flaky_proxy import FlakyProxy
from tests.end_to_end.support import Project, Records, Run, TrackingServer

STALL_SECONDS, MAX_STOP_SECONDS = 10, 25
_COMPARED = ("params", "outcome", "score", "optimizer_steps", "examples_seen")


class WatchedProxy(FlakyProxy):
    """Calls `on_request` once the server has acted on a request, and before the client hears of it."""

    on_request: Callable[[str], None] | None = None

    def answer(self, method: str, path: str, *rest: Any) -> Any:
        answer = super().answer(method, path, *rest)
        if self.on_request is not None:
            self.on_request(f"{method} {path}")
        return answer


class Deployment:
    def __init__(self, root: Path, stack: ExitStack) -> None:
        self.project = project = stack.enter_context(closing(Project(root)))
        self.server = TrackingServer(root).start()
        stack.callback(self.server.stop)
        self.cluster = stack.enter_context(closing(Cluster(root, root / "head", project.environment)))
        project.environment = self.cluster.start().environment
        self.proxy = stack.enter_context(closing(WatchedProxy(self.server.ready().uri)))
        self.faults = Counter[str]()
        self.failures: list[str] = []
        self.stop_seconds: list[float] = []

    def configure(self, grid: dict[str, Any], **more: Any) -> None:
        self.project.write_scripted(
            grid,
            storage=str(self.project.root / "shared"),
            mlflow={"tracking_uri": self.proxy.uri},
            recovery={"checkpoint_seconds": 1, "max_restarts": 1000, "stall_seconds": STALL_SECONDS},
            **more,
        )

    def count(self, fault: str, detail: str = "") -> None:
        self.faults[fault] += 1
        print(f"{time.strftime('%H:%M:%S')} fault {self.faults.total()}: {fault} {detail}", flush=True)

    def check(self, name: str, claim: str, holds: bool) -> None:
        print(f"{name}: {claim}: {holds}", flush=True)
        self.failures += [] if holds else [f"{name}: FAILED: {claim}"]

    def hang_up(self, run: Run) -> None:
        run.process.send_signal(signal.SIGHUP)
        self.wait_for_stop(run, time.monotonic())

    def wait_for_stop(self, run: Run, began: float) -> None:
        status = run.process.wait()  # It is 0 if the command was about to end anyway.
        self.stop_seconds.append(seconds := time.monotonic() - began)
        if status not in (0, 128 + signal.SIGHUP) or seconds > MAX_STOP_SECONDS:
            self.failures.append(f"FAILED: SIGHUP gave status {status} after {seconds:.0f} s:\n{run.err}")

    def check_sweep(self, summary: dict[str, Any], undisturbed: dict[str, Any]) -> None:
        name, trials, records = summary["name"], summary["trials"], Records(summary, self.server.uri)
        restarts = sum(trial["restarts"] for trial in trials)
        claim = f"{len(trials)} trials with {restarts} restarts have the undisturbed scores and steps"
        self.check(name, claim, _results(summary) == _results(undisturbed))
        expected = [summary["mlflow"]["run_id"], *(trial["run_id"] for trial in trials)]
        found = sorted((run.info.run_id, run.info.status) for run in records.all)
        claim = "the sweep and each trial have one run, which is FINISHED"
        self.check(name, claim, found == sorted((each, "FINISHED") for each in expected))


def _results(summary: dict[str, Any]) -> list[Any]:
    """Goes by the trials' settings and not their ids, since `retrain` tries the champion's first."""
    tested = summary["best"]["params"], summary["best"]["test_metrics"]["recall@10"]
    trials = sorted(summary["trials"], key=lambda trial: str(trial["params"]))
    return [tested, *([trial[name] for name in _COMPARED] for trial in trials)]

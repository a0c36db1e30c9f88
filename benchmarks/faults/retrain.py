"""Disturbs `retrain` at its calls to MLflow and in its scoring, and runs it again as cron would."""

import itertools
import os
import random
import signal
import time
from typing import Any

from benchmarks.faults.deployment import Deployment
from tests.end_to_end.support import Run, wait_for

MODEL, GRID = "disturbed", {"training.learning_rate": [0.1, 0.3]}
# These are the requests that change something, in the order in which `retrain` makes them.
MOMENTS = (
    "runs/create",
    "runs/log-batch",
    "runs/update",
    "/artifacts/model/",
    "model-versions/create",
    "POST /api/2.0/mlflow/registered-models/alias",
    "model-versions/set-tag",
)
KINDS = {"killed retrain": 4, "SIGHUP in retrain": 1, "429s in retrain": 2, "hung scoring": 1}  # by weight
FAULTS_A_RETRAIN = 4


class DisturbedRetrain:
    def __init__(self, deployment: Deployment, name: str, had_champion: bool) -> None:
        self._had_champion = had_champion
        self._deployment, self._proxy, self._name = deployment, deployment.proxy, name
        self._run: Run | None = None

    def disturb(self, kind: str, moment: str) -> None:
        """Counts the fault only if the command comes to its moment."""
        if kind == "429s in retrain":
            refused = self._proxy.refused
            self._proxy.refuse(3, path=moment)
            has_struck = self._comes(lambda: self._proxy.refused >= refused + 3)
            self._proxy.heal()
        elif kind == "hung scoring":
            has_struck = self._hang_in_scoring()
        else:
            has_struck = self._signal_at(moment, signal.SIGKILL if "killed" in kind else signal.SIGHUP)
        if has_struck:
            self._deployment.count(kind, "" if kind == "hung scoring" else f"at {moment}")

    def finish(self) -> dict[str, Any]:
        return self._running().ends_with(0).summary

    def _running(self) -> Run:
        if self._run is None:
            self._run = self._deployment.project.start("retrain", "--json", "--set", f"name={self._name}")
        return self._run

    def _comes(self, condition: Any) -> bool:
        run = self._running()
        wait_for(lambda: condition() or run.process.poll() is not None, "retrain")
        return bool(condition())

    def _hang_in_scoring(self) -> bool:
        signs = [self._deployment.project.signs / name for name in ("trained", "hang-in-test")]
        run = self._running()
        noticed = run.err.count("in hang_if_told (")
        for sign in signs:
            sign.touch()
        has_struck = self._comes(lambda: run.err.count("in hang_if_told (") > noticed)
        for sign in signs:
            sign.unlink(missing_ok=True)
        return has_struck

    def _signal_at(self, moment: str, number: int) -> bool:
        run, sent_at = self._running(), []

        def on_request(request: str) -> None:
            if moment in request and not sent_at:
                run.process.send_signal(number)
                sent_at.append(time.monotonic())

        self._proxy.on_request = on_request
        has_struck = self._comes(lambda: sent_at)
        self._proxy.on_request = None
        if has_struck and number == signal.SIGHUP:
            self._deployment.wait_for_stop(run, sent_at[0])
        if has_struck and run.process.wait():
            self._run = None
            if self._had_champion:
                self._deployment.check(self._name, "the champion loads", _champion_loads(self._deployment))
        return has_struck


def disturb_retrain(deployment: Deployment, rng: random.Random, faults: int) -> None:
    from mlflow import MlflowClient

    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    # The scores are all equal, and a negative margin promotes them all the same.
    deployment.configure(GRID, name="undisturbed", retrain={"model": MODEL, "min_improvement": -1})
    project, wanted = deployment.project, deployment.faults.total() + faults
    undisturbed = project.start("sweep", "--json").ends_with(0).summary
    client = MlflowClient(deployment.server.uri, deployment.server.uri)
    for number in itertools.count(1):
        retrain = DisturbedRetrain(deployment, name := f"retrain-{number}", had_champion=number > 1)
        for moment in sorted(rng.sample(MOMENTS, FAULTS_A_RETRAIN), key=MOMENTS.index):
            if deployment.faults.total() < wanted:
                retrain.disturb(rng.choices(list(KINDS), list(KINDS.values()))[0], moment)
        result = retrain.finish()
        summary = project.start("status", "--json", "--set", f"name={name}").ends_with(0).summary
        deployment.check_sweep(summary, undisturbed)
        versions = client.search_model_versions(f"name='{MODEL}'")
        champion = client.get_model_version_by_alias(MODEL, "champion")
        winner = next(each["run_id"] for each in summary["trials"] if each["rank"] == 1)
        found = len(versions), int(champion.version), champion.run_id
        deployment.check(
            name, "one new version is the champion", found == (number, result["version"], winner)
        )
        deployment.check(name, "the champion loads", _champion_loads(deployment))
        if deployment.faults.total() >= wanted:
            return


def _champion_loads(deployment: Deployment) -> bool:
    """Loads it from the registry as a server would, and reads its weights."""
    import mlflow
    from safetensors.torch import load_file

    mlflow.set_tracking_uri(deployment.server.uri)
    folder = deployment.project.root / f"champion-{time.monotonic_ns()}"
    folder.mkdir()
    try:
        mlflow.pyfunc.load_model(f"models:/{MODEL}@champion", dst_path=str(folder))
        return "layers.0.weight" in load_file(next(folder.rglob("model.safetensors")))
    except Exception as error:
        print(f"the champion does not load: {error!r}")
        return False

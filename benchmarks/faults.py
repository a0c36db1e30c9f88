"""Kills workers, nodes, the driver and the MLflow server at random during one grid sweep.

    scripts/loopback .venv/bin/python -m benchmarks.faults [--kills 20] [--seed 0]

It runs on the test suite's three-node cluster, and fails unless the sweep ends with the scores of an
undisturbed one and with exactly one MLflow run for each trial.
"""

import argparse
import contextlib
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from tests.end_to_end.cluster import TUNE_ACTOR_TITLES, WORKERS, Cluster
from tests.end_to_end.support import Project, Records, TrackingServer, wait_for

GRID = {
    "training.learning_rate": [0.03, 0.1, 0.3],
    "training.batch_size": [8, 16],
    "behaviour": ["fine", "splits"],
}
VICTIMS = ("worker", "node", "driver", "mlflow")


class FaultInjector:
    def __init__(self, project: Project, cluster: Cluster, server: TrackingServer, seed: int) -> None:
        self._project, self._cluster, self._server = project, cluster, server
        self._rng = random.Random(seed)
        self._is_server_down = False
        self.sweep = self._start_driver()

    def kill_one(self) -> str:
        """Kills one victim once training has gone on for a little, so that it meets a sweep at work."""
        saved = self._checkpoints()
        self.sweep.wait_for(lambda: self._checkpoints() > saved + 1, "training to go on")
        time.sleep(self._rng.uniform(0, 3))
        victim = self._rng.choice(VICTIMS)
        was_down = self._is_server_down
        if victim == "worker":
            wait_for(self._kill_a_worker, "a worker to kill")
        elif victim == "node":
            node = self._rng.choice(list(WORKERS))
            self._cluster.wait_until_up(node)
            self._cluster.lose(node)
            self._cluster.add(node)
        elif victim == "driver":
            self.sweep.process.kill()
            self.sweep.process.wait()
            self.sweep = self._start_driver()
        else:
            self.restore_server()
            self._server.stop()
            self._is_server_down = True
        if was_down and victim != "mlflow":  # An outage thus spans the next fault.
            self.restore_server()
        return victim

    def restore_server(self) -> None:
        if self._is_server_down:
            self._server.start().ready()
            self._is_server_down = False

    def _start_driver(self) -> Any:
        return self._project.start("sweep", "--json", "--resume", "--set", "name=disturbed")

    def _checkpoints(self) -> int:
        ledgers = self._project.folder.glob("sweeps/disturbed/*/ledger.jsonl")
        return sum(path.read_text().count('"saving"') for path in ledgers)

    def _kill_a_worker(self) -> bool:
        """Kills Ray's actor, or the trial's own process under the actor's fork server."""
        with contextlib.suppress(psutil.Error, IndexError):
            nodes = [psutil.Process(self._cluster.nodes[name].pid) for name in WORKERS]
            everything = [each for node in nodes for each in node.children(recursive=True)]
            actors = [each for each in everything if " ".join(each.cmdline()).startswith(TUNE_ACTOR_TITLES)]
            actor = self._rng.choice(actors)
            trial_processes = [each for child in actor.children() for each in child.children()]
            self._rng.choice([actor, *trial_processes]).kill()
            return True
        return False


def results(summary: dict[str, Any]) -> list[Any]:
    kept = ("params", "outcome", "score", "optimizer_steps", "examples_seen")
    return [[trial[name] for name in kept] for trial in summary["trials"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        project = stack.enter_context(contextlib.closing(Project(root)))
        server = TrackingServer(root).start()
        stack.callback(server.stop)
        cluster = stack.enter_context(contextlib.closing(Cluster(root, root / "head", project.environment)))
        project.environment = cluster.start().environment
        project.write_scripted(
            GRID,
            storage=str(root / "shared"),
            mlflow={"tracking_uri": server.ready().uri},
            recovery={"checkpoint_seconds": 1, "max_restarts": options.kills},
        )
        undisturbed = project.start("sweep", "--json").ends_with(0).summary

        (project.signs / "slow").touch()
        injector, kills = FaultInjector(project, cluster, server, options.seed), Counter[str]()
        for number in range(1, options.kills + 1):
            kills[victim := injector.kill_one()] += 1
            print(f"{time.strftime('%H:%M:%S')} kill {number}: {victim}", flush=True)
        injector.restore_server()
        (project.signs / "slow").unlink()
        disturbed = injector.sweep.ends_with(0).summary

        records = Records(disturbed)
        statuses = Counter(run.info.status for run in records.all)
        is_same = results(disturbed) == results(undisturbed)
        has_one_run_each = set(records.children) == {trial["run_id"] for trial in disturbed["trials"]}
        print(f"kills: {dict(kills)}; restarts: {sum(trial['restarts'] for trial in disturbed['trials'])}")
        print(f"{len(disturbed['trials'])} trials; scores and steps equal the undisturbed sweep's: {is_same}")
        print(f"one run for each trial: {has_one_run_each}; all runs: {dict(statuses)}")
        if not (is_same and has_one_run_each and statuses == {"FINISHED": len(undisturbed["trials"]) + 1}):
            raise SystemExit(1)


if __name__ == "__main__":
    main()

"""Disturbs grid sweeps while they train, one after another, until enough faults have struck."""

import contextlib
import itertools
import random
import signal
import time
from collections.abc import Callable
from typing import Any

import psutil

from benchmarks.faults.deployment import Deployment
from tests.end_to_end.cluster import TUNE_ACTOR_TITLES, WORKERS
from tests.end_to_end.support import Run, wait_for

GRID = {
    "training.learning_rate": [0.03, 0.1, 0.3],
    "training.batch_size": [8, 16],
    "behaviour": ["fine", "splits"],
}


class DisturbedSweep:
    """Each fault returns whether it has struck, which it cannot once the sweep has ended."""

    def __init__(self, deployment: Deployment, rng: random.Random, name: str) -> None:
        self._deployment, self._project, self._rng, self._name = deployment, deployment.project, rng, name
        self._is_server_down = False
        self._run = self._start()
        self._faults: dict[str, tuple[Callable[[], bool], int]] = {  # with their weights
            "killed worker": (lambda: self._signal_a_worker(signal.SIGKILL), 3),
            "lost node": (self._lose_a_node, 3),
            "killed driver": (self._kill_the_driver, 3),
            "MLflow down": (self._stop_the_server, 2),
            "hung trial": (self._hang_a_trial, 3),
            "frozen worker": (self._freeze_a_worker, 1),
            "SIGHUP": (self._hang_up, 3),
            "429s": (self._refuse_requests, 3),
        }

    def disturb(self) -> bool:
        """Strikes once training has gone on for a little. Returns False if the sweep has ended."""
        saved = self._count('"saving"')
        if not self._comes(lambda: self._count('"saving"') > saved + 1):
            return False
        time.sleep(self._rng.uniform(0, 2))
        (name,) = self._rng.choices(list(self._faults), [weight for _, weight in self._faults.values()])
        was_down = self._is_server_down
        if self._run.process.poll() is None and self._faults[name][0]():
            self._deployment.count(name)
        if was_down and name != "MLflow down":  # An outage thus spans the next fault.
            self._restore_the_server()
        return True

    def finish(self) -> dict[str, Any]:
        (self._project.signs / "slow").unlink()
        has_missed_records = self._is_server_down or self._run.process.poll() is not None
        self._restore_the_server()
        self._run.ends_with(0)
        if has_missed_records and "wait in the ledger" in self._run.err:
            self._project.start("sync", "--set", f"name={self._name}").ends_with(0)
        return self._project.start("status", "--json", "--set", f"name={self._name}").ends_with(0).summary

    def _start(self) -> Run:
        (self._project.signs / "slow").touch()
        return self._project.start("sweep", "--json", "--resume", "--set", f"name={self._name}")

    def _comes(self, condition: Callable[[], object]) -> bool:
        has_ended = lambda: self._run.process.poll() is not None and "ended"  # noqa: E731
        return wait_for(lambda: condition() or has_ended(), "the sweep") != "ended"

    def _count(self, text: str) -> int:
        ledgers = self._project.folder.glob(f"sweeps/{self._name}/*/ledger.jsonl")
        return sum(path.read_text().count(text) for path in ledgers)

    def _signal_a_worker(self, number: int) -> bool:
        """Picks a busy actor of Ray's. SIGKILL may instead hit the trial's process under its fork server."""

        def attempt() -> bool:
            with contextlib.suppress(psutil.Error, IndexError):
                nodes = [psutil.Process(self._deployment.cluster.nodes[name].pid) for name in WORKERS]
                everything = [each for node in nodes for each in node.children(recursive=True)]
                actors = [each for each in everything if each.cmdline()[0].startswith(TUNE_ACTOR_TITLES)]
                trials = {each: [t for c in each.children() for t in c.children()] for each in actors}
                actor = self._rng.choice([each for each in actors if trials[each]])
                victims = [actor, *trials[actor]] if number == signal.SIGKILL else [actor]
                self._rng.choice(victims).send_signal(number)
                return True
            return False

        return self._comes(attempt)

    def _freeze_a_worker(self) -> bool:
        noticed = self._count("stopped answering")
        is_frozen = self._signal_a_worker(signal.SIGSTOP)
        return is_frozen and self._comes(lambda: self._count("stopped answering") > noticed)

    def _hang_a_trial(self) -> bool:
        noticed, sign = self._count("in hang_if_told"), self._project.signs / "hang-any"
        sign.touch()
        has_struck = self._comes(lambda: self._count("in hang_if_told") > noticed)
        sign.unlink(missing_ok=True)
        return has_struck

    def _lose_a_node(self) -> bool:
        cluster, node = self._deployment.cluster, self._rng.choice(list(WORKERS))
        cluster.wait_until_up(node)
        cluster.lose(node)
        cluster.add(node)
        return True

    def _kill_the_driver(self) -> bool:
        self._run.process.kill()
        self._run.process.wait()
        self._run = self._start()
        return True

    def _hang_up(self) -> bool:
        self._deployment.hang_up(self._run)
        self._run = self._start()
        return True

    def _refuse_requests(self) -> bool:
        proxy = self._deployment.proxy
        refused = proxy.refused
        proxy.refuse(self._rng.randint(1, 4), retry_after=self._rng.choice([None, 1]))
        return self._comes(lambda: proxy.refused > refused)

    def _stop_the_server(self) -> bool:
        self._restore_the_server()
        self._deployment.server.stop()
        self._is_server_down = True
        return True

    def _restore_the_server(self) -> None:
        if self._is_server_down:
            self._deployment.server.start().ready()
            self._is_server_down = False


def disturb_sweeps(deployment: Deployment, rng: random.Random, faults: int) -> None:
    deployment.configure(GRID)
    undisturbed = deployment.project.start("sweep", "--json").ends_with(0).summary
    wanted = deployment.faults.total() + faults
    for number in itertools.count(1):
        sweep = DisturbedSweep(deployment, rng, f"sweep-{number}")
        while deployment.faults.total() < wanted and sweep.disturb():
            pass
        deployment.check_sweep(sweep.finish(), undisturbed)
        if deployment.faults.total() >= wanted:
            return

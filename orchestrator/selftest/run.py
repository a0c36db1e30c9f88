"""Runs the self-test where a sweep would run: on a cluster's workers, or else on this machine."""

import os
import platform
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.cluster.embedded.private_node import cluster_on_this_node
from orchestrator.report.terminal import Terminal
from orchestrator.selftest.output import progress_line
from orchestrator.selftest.sweeps import SWEEPS, Place, time_sweeps
from trials.errors import SettingError
from trials.selftest.isolation import Isolation
from trials.selftest.results import Result, Row
from trials.selftest.suite import run_suite

TIME_BUDGET_SECONDS = 8 * 60
SWEEPS_NEED = ("ray", "mlflow", "datasets", "optuna")


def run_selftest(terminal: Terminal) -> tuple[list[Row], float]:
    """Returns the rows, machine by machine, and the seconds that they took."""
    began = time.monotonic()
    with ExitStack() as stack:
        run = _SelfTest(terminal, stack)
        for row in stack.enter_context(closing(run.all_rows(began + TIME_BUDGET_SECONDS))):
            run.rows.append(row)
            terminal.say(progress_line(row))
    hosts = list(dict.fromkeys(row.host for row in run.rows))
    return sorted(run.rows, key=lambda row: hosts.index(row.host)), time.monotonic() - began


class _SelfTest:
    def __init__(self, terminal: Terminal, stack: ExitStack) -> None:
        self.rows: list[Row] = []
        self._terminal, self._stack = terminal, stack
        self._scratch = self._new_folder(None)
        self._isolation = stack.enter_context(closing(Isolation(self._scratch)))

    def all_rows(self, deadline: float) -> Generator[Row, None, None]:
        host, address = platform.node(), "local"
        missing = ", ".join(name for name in SWEEPS_NEED if find_spec(name) is None)
        no_sweeps = missing and f"not installed: {missing}"
        try:
            if not missing:
                address = os.environ.get("RAY_ADDRESS") or cluster_on_this_node() or address
            if address != "local":
                yield from self._on_cluster(address, deadline)
                return
        except Exception as error:  # A broken installation fails in any way.
            problem = error.problem if isinstance(error, SettingError) else f"{type(error).__name__}: {error}"
            advice = "Put that right and try again. The rows that follow are of this machine alone"
            yield Row("Ray", host, "-", 0, Result("failed", " ".join(problem.split()), advice))
            no_sweeps = "Ray cannot be used"
        self._terminal.say(f"Testing this machine, {host}.")
        first = len(self.rows)
        yield from run_suite(self._isolation)
        if no_sweeps:
            yield from _skipped_sweeps(host, no_sweeps)
        else:
            place = Place(host, address, self._scratch, self.rows[first].result.figures.get("gpus", 0))
            yield from time_sweeps(place, self._scratch, self._isolation, self.rows, deadline)

    def _on_cluster(self, address: str, deadline: float) -> Iterator[Row]:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._scratch)  # The imports below make that folder.
        from orchestrator.cluster.connection import connected
        from orchestrator.selftest import nodes

        name = f"cluster {address}"
        with (
            self._terminal.redirected_to(self._scratch / "ray.log"),
            connected(address, "the self-test", "set RAY_ADDRESS=local") as cluster,
        ):
            workers = nodes.workers_of(cluster)
            self._terminal.say(f"Testing the {name}: {', '.join(each.host for each in workers)}.")
            yield from nodes.rows_of(workers)
            if any(row.check == nodes.NODE for row in self.rows):
                yield from _skipped_sweeps(name, "a node is lost or busy")
                return
            shared = next((each for each in self._folders_to_share() if nodes.all_see(workers, each)), None)
        if shared is None:
            yield from _skipped_sweeps(
                name, "they need shared storage: run this in a folder that every node mounts"
            )
        else:
            place = Place(name, address, shared, sum(each.gpus for each in workers))
            yield from time_sweeps(place, self._scratch, self._isolation, self.rows, deadline)

    def _folders_to_share(self) -> Iterator[Path]:
        yield self._scratch
        with suppress(OSError):
            yield self._new_folder(Path.cwd())

    def _new_folder(self, parent: Path | None) -> Path:
        folder = TemporaryDirectory(prefix="selftest-", dir=parent, ignore_cleanup_errors=True)
        return Path(self._stack.enter_context(folder))


def _skipped_sweeps(host: str, why: str) -> Iterator[Row]:
    return (Row(name, host, "-", 0, Result("skipped", why)) for name in SWEEPS)

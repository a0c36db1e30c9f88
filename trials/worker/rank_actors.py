"""Runs the other ranks of a data-parallel trial, each in its bundle of the trial's placement group."""

import socket
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trials.records import Ended
from trials.spec import Assignment, RankInfo
from trials.worker.process import Launcher, TrialProcess


def worker_lost(error: Exception) -> Ended:
    # When the memory monitor kills an actor, Ray may raise a plain actor error that says so only in its text.
    if isinstance(error, OutOfMemoryError) or "running low on memory" in str(error):
        return Ended("failed", "Ray's memory monitor killed the worker for lack of host memory", "memory")
    if type(error) is TimeoutError:
        return Ended("failed", "its worker has stopped answering (recovery.stall_seconds)", "crash")
    return Ended("failed", f"the worker or its node was lost ({type(error).__name__})", "crash")


class Rank:
    def __init__(self) -> None:
        self._launcher = Launcher()
        self._process: TrialProcess | None = None
        self._ended: Ended | None = None

    def begin(self, assignment: Assignment) -> None:
        assert assignment.rank_info is not None
        rank_info = replace(assignment.rank_info, own_host=ray.util.get_node_ip_address())
        self._process, self._ended = self._launcher.launch(replace(assignment, rank_info=rank_info)), None

    def ended(self, timeout: float) -> Ended | None:
        if self._ended is None and self._process is not None:
            records = self._process.next_records(timeout)
            self._ended = next((each for each in records if isinstance(each, Ended)), None)
        return self._ended

    def is_stalled(self) -> bool:
        return self._process is None or self._ended is not None or self._process.watchdog.is_stalled()

    def stacks(self) -> str:
        return self._process.watchdog.stacks() if self._process else ""

    def stop(self, seconds: float) -> None:
        if self._process is not None:
            self._process.close(seconds)
            self._process = None


class RankActors:
    """Controls the actors of ranks 1 and up. They belong to the first rank's actor, and end with it."""

    def __init__(self) -> None:
        self._actors: list[Any] = []

    def begin(self, assignment: Assignment) -> RankInfo:
        """Starts the other ranks, and returns the first rank's `RankInfo`."""
        spec, host = assignment.spec, ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as unused:
            rank_info = RankInfo(0, host, unused.getsockname()[1], host)
        group = ray.util.get_current_placement_group()
        assert group is not None  # Tune starts every trial in one.
        self._actors = self._actors or [
            ray.remote(Rank)
            .options(
                num_cpus=spec.cpus,
                num_gpus=spec.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            )
            .remote()
            for rank in range(1, spec.workers)
        ]
        for rank, actor in enumerate(self._actors, start=1):
            actor.begin.remote(replace(assignment, rank_info=replace(rank_info, rank=rank)))
        return rank_info

    def failure(self, timeout: float) -> Ended | None:
        """Returns a rank's failure, if any. A fault comes first, since the others' errors follow from it."""
        try:
            outcomes = ray.get([actor.ended.remote(timeout) for actor in self._actors])
        except RayError as error:
            self._kill()
            return worker_lost(error)
        failures = [each for each in outcomes if each and each.outcome == "failed"]
        return min(failures, key=lambda each: each.fault is None, default=None)

    def stacks_if_stalled(self) -> list[str] | None:
        """Returns None while any rank makes progress, since the others may be waiting for it."""
        try:
            if all(ray.get([actor.is_stalled.remote() for actor in self._actors])):
                return ray.get([actor.stacks.remote() for actor in self._actors])
        except RayError:  # The next call of `failure` reports it.
            pass
        return None

    def stop(self, seconds: float) -> None:
        try:
            ray.get([actor.stop.remote(seconds) for actor in self._actors])
        except RayError:
            self._kill()

    def _kill(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._actors = []

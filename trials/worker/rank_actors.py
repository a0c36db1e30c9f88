"""The further workers of a data-parallel trial, each in its bundle of the trial's placement group."""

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
    if isinstance(error, OutOfMemoryError) or "running low on memory" in str(error):
        return Ended("failed", "Ray's memory monitor killed the worker for lack of host memory", "memory")
    return Ended("failed", f"the worker or its node was lost ({type(error).__name__})", "crash")


class Rank:
    def __init__(self) -> None:
        self._launcher = Launcher()
        self._process: TrialProcess | None = None
        self._ending: Ended | None = None

    def begin(self, assignment: Assignment) -> None:
        rank_info = assignment.rank_info and replace(
            assignment.rank_info, own_host=ray.util.get_node_ip_address()
        )
        self._process, self._ending = self._launcher.launch(replace(assignment, rank_info=rank_info)), None

    def ending(self, timeout: float) -> Ended | None:
        if self._ending is None and self._process is not None:
            records = self._process.next_records(timeout)
            self._ending = next((each for each in records if isinstance(each, Ended)), None)
        return self._ending

    def stop(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None


class RankActors:
    """Their actors belong to the first rank's, and end with it."""

    def __init__(self) -> None:
        self._actors: list[Any] = []

    def begin(self, assignment: Assignment) -> RankInfo:
        """Starts them, and gives the first rank's seat."""
        spec, host = assignment.spec, ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as unused:
            rank_info = RankInfo(0, host, unused.getsockname()[1], host)
        group = ray.util.get_current_placement_group()
        assert group is not None  # Tune starts every trial in one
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
        """How one of them has failed. A fault comes first, since the others' errors follow from it."""
        try:
            endings = ray.get([actor.ending.remote(timeout) for actor in self._actors])
        except RayError as error:
            self._dismiss()
            return worker_lost(error)
        failures = [ending for ending in endings if ending and ending.outcome == "failed"]
        return min(failures, key=lambda ending: ending.fault is None, default=None)

    def stop(self) -> None:
        try:
            ray.get([actor.stop.remote() for actor in self._actors])
        except RayError:
            self._dismiss()

    def _dismiss(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._actors = []

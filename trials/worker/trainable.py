"""Defines a trial's Ray actor. It stays light and is reused, and the job runs in a process of its own."""

import time
from dataclasses import replace
from typing import Any

import ray
from ray import tune

from trials.records import Ended, Record
from trials.spec import TRAINING_JOBS, Assignment
from trials.worker.gpu_holder import NODE_ID_LABEL
from trials.worker.process import SECONDS_TO_UNWIND, Launcher, TrialProcess
from trials.worker.rank_actors import RankActors
from trials.worker.stalls.ending import log_stall

# An actor answers nothing, not even a stop, while it waits.
MAX_WAIT_SECONDS = 1.0


class TrialTrainable(tune.Trainable):
    """Relays a job's records. No result is marked `done`, since Tune would hide it from the scheduler."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        # A function of the head node's would travel with the class, and bring all its imports to the actor.
        selector = [{NODE_ID_LABEL: config["node_id"]}] if config["node_id"] else None
        return tune.PlacementGroupFactory(config["bundles"], bundle_label_selector=selector)

    def setup(self, config: dict[str, Any]) -> None:
        self._assignment: Assignment = ray.get(config["assignment"])
        self._launcher = Launcher()
        self._others = RankActors()
        self._process: TrialProcess | None = None
        self._reported_at = 0.0

    def step(self) -> dict[str, Any]:
        assignment = self._assignment
        has_others = assignment.spec.workers > 1 and assignment.job in TRAINING_JOBS
        if self._process is None:
            self._reported_at = time.monotonic()
            rank_info = self._others.begin(assignment) if has_others else None
            self._process = self._launcher.launch(replace(assignment, rank_info=rank_info))
        records = self._process.next_records(MAX_WAIT_SECONDS)
        if has_others:
            records = self._with_failure_of_others(records)
        if not records and self._process.watchdog.is_stalled():
            records = self._end_if_all_ranks_hang(self._process)
        if records and isinstance(records[-1], Ended):
            self.end_job()
        before, self._reported_at = self._reported_at, time.monotonic()
        return {"records": records, "seconds": self._reported_at - before}

    def interrupt(self) -> None:
        if self._process is not None:
            self._process.interrupt()

    def resize(self, share: float) -> None:
        if self._process is not None:
            self._process.resize(share)

    def end_job(self, seconds: float = SECONDS_TO_UNWIND) -> None:
        if self._process is not None:
            self._process.close(seconds)
            self._others.stop(seconds)
            self._process = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.end_job()
        self._assignment = ray.get(new_config["assignment"])
        return True

    def cleanup(self) -> None:
        self.end_job()
        self._launcher.close()

    def _end_if_all_ranks_hang(self, process: TrialProcess) -> list[Record]:
        if (theirs := self._others.stacks_if_stalled()) is None:
            return []
        stacks = process.watchdog.stacks()
        stacks += "".join(f"\nRank {rank}\n{each}" for rank, each in enumerate(theirs, start=1) if each)
        self.end_job(seconds=0)
        return [log_stall(self._assignment.spec, stacks)]

    def _with_failure_of_others(self, records: list[Record]) -> list[Record]:
        if not records:  # The first rank may be waiting for one that has failed.
            if (failure := self._others.failure(0)) is None:
                return []
            # Or they have failed because the first has ended, which it is about to report.
            assert self._process is not None
            records = self._process.next_records(SECONDS_TO_UNWIND) or [failure]
        if isinstance(records[-1], Ended) and records[-1].outcome == "failed":
            failure = self._others.failure(MAX_WAIT_SECONDS)
            if failure is not None and failure.fault:
                return [*records[:-1], failure]
        return records

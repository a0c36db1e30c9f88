"""Carries out `resources.gpus: auto`, by connecting a pool of GPUs to Ray and to the running attempts."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray

from orchestrator.cluster.memory_cache import memory_key
from orchestrator.cluster.placement.base import Launch, Placement
from orchestrator.cluster.placement.gpu import Request
from orchestrator.cluster.placement.pool import GpuPool
from orchestrator.cluster.placement.reservations import Reservations
from orchestrator.cluster.session import ClusterSession
from orchestrator.ledger.state import Attempt
from trials.records import Ended, Record, Usage
from trials.spec import Assignment


class SharedPlacement(Placement):
    """Places every job that needs a GPU, since Ray would have none left for a job outside the pool."""

    def __init__(self, session: ClusterSession) -> None:
        super().__init__(session)
        self._pool = GpuPool()
        self._reservations = Reservations(self._pool)
        self._waiting: dict[Request, Launch] = {}
        self._requests: dict[Launch, Request] = {}
        self._lost_share: set[str] = set()  # the trials that have not started again since
        self._ending: dict[Any, Launch] = {}  # by the call that ends its process

    def has_room(self) -> bool:
        session, pool = self._session, self._pool
        if self.count >= (session.max_concurrent or math.inf):
            return False
        unreserved = session.slots() - len(pool.gpus_for(session.tiers[0]))
        return not self.count or len(pool.waiting) < unreserved or pool.has_open_place(session.tiers[0])

    def submit(self, attempt: Attempt, assignment: Assignment) -> None:
        tier, spec = self._session.tiers[attempt.trial.tier], assignment.spec
        if not tier.gpus:
            super().submit(attempt, assignment)
            return
        if attempt.trial.id in self._lost_share:
            self._lost_share.remove(attempt.trial.id)
            assignment = replace(assignment, spec=replace(spec, has_lost_share=True))
        setting = None
        if attempt.job == "train" and attempt.trial.tier == 0:
            setting = f"{memory_key(spec, dict(spec.settings))} {spec.settings.get('training.batch_size')}"
        request = Request(tier, setting)
        self.count += 1
        self._pool.waiting.append(request)
        self._waiting[request] = Launch(attempt, assignment, [{"CPU": tier.cpus}])

    def next_launch(self) -> Launch | None:
        calls = list(self._ending)
        for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0] if calls else []:
            self.on_end(self._ending.pop(call))
        self._pool.nodes = self._session.nodes(recount=self._reservations.collect())
        for request in self._pool.schedule():
            assert request.gpu is not None
            launch, environment = self._waiting.pop(request), request.gpu.environment
            launch.assignment = replace(launch.assignment, environment=environment, share=request.share)
            launch.node_id = request.gpu.node_id
            self._requests[launch] = request
            self._ready.append(launch)
        self._reservations.adjust()
        return super().next_launch()

    def on_records(self, launch: Launch, records: Sequence[Record], seconds: float) -> list[Record]:
        if request := self._requests.get(launch):
            request.has_begun = True
            for usage in (each for each in records if isinstance(each, Usage)):
                self._pool.on_usage(request, usage, time.monotonic())
            records = [
                self._pool.on_ended(request, each) if isinstance(each, Ended) else each for each in records
            ]
            if any(isinstance(each, Ended) and each.fault == "share" for each in records):
                self._lost_share.add(launch.attempt.trial.id)
        return super().on_records(launch, records, seconds)

    def instruct(self, launch: Launch, actor: Any) -> None:
        if (request := self._requests.get(launch)) is None:
            return
        if request.is_paused:
            actor.interrupt.remote()
        elif request.share != launch.assignment.share:
            launch.assignment = replace(launch.assignment, share=request.share)
            actor.resize.remote(request.share)

    def on_end(self, launch: Launch, actor: Any = None) -> None:
        if actor is not None and launch in self._requests:  # A pruned trial keeps its memory until it exits.
            self._ending[actor.end_job.remote()] = launch
            return
        if (request := self._requests.pop(launch, None)) and request.gpu:
            request.gpu.remove(request)
        super().on_end(launch)

    def is_stranded(self, launch: Launch) -> bool:
        return launch.node_id is not None and launch.node_id not in self._pool.nodes

    def close(self) -> None:
        self._reservations.close()

    def _devices(self, launch: Launch) -> float:
        if (request := self._requests.get(launch)) and request.gpu:
            return request.gpu.part_of(request)
        return super()._devices(launch)

"""Keeps an eye on the cluster and on signals while trials run."""

import math
import time

from orchestrator.config.schema import ResourcesConfig
from orchestrator.sweep.cluster import Cluster
from orchestrator.sweep.conductor import Conductor
from orchestrator.sweep.ledger import Ledger
from orchestrator.sweep.resources import Tier, trials_at_once
from orchestrator.sweep.signals import Signals

RECOUNT_SECONDS = 5
PATIENCE_SECONDS = 60


class Watch:
    def __init__(
        self,
        conductor: Conductor,
        ledger: Ledger,
        cluster: Cluster,
        resources: ResourcesConfig,
        tier: Tier,
        signals: Signals,
    ) -> None:
        self._conductor = conductor
        self._ledger = ledger
        self._cluster = cluster
        self._resources = resources
        self._tier = tier
        self._signals = signals
        self._slots, self._counted_at = 0, -math.inf
        self._complain_at: float | None = None

    def slots(self) -> int:
        """No more trials are drawn than can run, so that each draw knows every result so far."""
        if time.monotonic() - self._counted_at > RECOUNT_SECONDS:
            room = trials_at_once(self._tier, self._resources.workers, list(self._cluster.nodes().values()))
            if self._cluster.on_demand:  # an autoscaler adds nodes only for requests that wait
                room = self._resources.max_concurrent or room + 1
            self._slots = max(1, min(room, self._resources.max_concurrent or room))
            self._counted_at = time.monotonic()
        return self._slots

    def tick(self, all_are_waiting: bool) -> None:
        if self._signals.received:
            self._conductor.stop("interrupted", f"interrupted by {self._signals.received.name}")
        if not all_are_waiting:
            self._complain_at = None
        elif self._complain_at is None:
            self._complain_at = time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() > self._complain_at:
            self._complain_at = math.inf
            self._ledger.append(
                "notice", text="every trial is waiting for resources: `ray status` shows what holds them"
            )

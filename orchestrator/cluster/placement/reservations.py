"""Reserves whole GPUs from Ray for a pool, and gives them back.

Ray cannot change a running actor's fraction of a GPU, nor be told which of a node's GPUs to take it from.
"""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from orchestrator.cluster.placement.gpu import Gpu
from orchestrator.cluster.placement.pool import GpuPool
from orchestrator.cluster.resources import Tier
from trials.worker.gpu_holder import NODE_ID_LABEL, GpuHolder

IDLE_SECONDS = 10


@dataclass
class _Holder:
    actor: Any
    call: Any  # `locate` while it is pending, and then `hold`
    last_used: float = 0


class Reservations:
    def __init__(self, pool: GpuPool) -> None:
        self._pool = pool
        self._actor_class = ray.remote(GpuHolder)
        self._pending: dict[Tier, list[_Holder]] = defaultdict(list)
        self._held: dict[Gpu, _Holder] = {}

    def collect(self) -> bool:
        """Tells the pool of the GPUs that have come or gone, and returns whether there were any."""
        holders = [*self._held.values(), *(each for group in self._pending.values() for each in group)]
        calls = [each.call for each in holders]
        ended = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0] if calls else [])
        for gpu in [gpu for gpu, holder in self._held.items() if holder.call in ended]:
            self._release(gpu)
        for group in self._pending.values():
            for holder in [each for each in group if each.call in ended]:
                group.remove(holder)
                self._hold(holder)
        return bool(ended)

    def adjust(self) -> None:
        """Asks for a GPU for each attempt that has no place, and releases those that stay idle."""
        wanted, now = Counter(request.tier for request in self._pool.unplaced), time.monotonic()
        for tier in {*wanted, *self._pending}:
            group = self._pending[tier]
            group += [self._ask(tier) for _ in range(wanted[tier] - len(group))]
            while len(group) > wanted[tier]:
                ray.kill(group.pop().actor)
        for gpu, holder in list(self._held.items()):
            if not self._pool.is_idle(gpu):
                holder.last_used = now
            elif now - holder.last_used > IDLE_SECONDS:
                self._release(gpu)

    def close(self) -> None:
        for holder in (each for group in self._pending.values() for each in group):
            ray.kill(holder.actor)
        for gpu in list(self._held):
            self._release(gpu)

    def _ask(self, tier: Tier) -> _Holder:
        # The holder takes no CPU, so Ray would also put it on a node that has too few for a trial.
        full = self._pool.full_nodes(tier)
        actor: Any = self._actor_class.options(
            num_cpus=0,
            num_gpus=1,
            resources={name: each for name, each in tier.bundle.items() if name not in ("CPU", "GPU")},
            label_selector={NODE_ID_LABEL: f"!in({','.join(full)})"} if full else None,
        ).remote()
        return _Holder(actor, actor.locate.remote())

    def _hold(self, holder: _Holder) -> None:
        try:
            gpu = self._pool.add_gpu(*ray.get(holder.call))
        except RayError:  # Its node is lost, and `adjust` asks again.
            return
        self._held[gpu] = _Holder(holder.actor, holder.actor.hold.remote(), time.monotonic())

    def _release(self, gpu: Gpu) -> None:
        gpu.is_reserved = False
        ray.kill(self._held.pop(gpu).actor)

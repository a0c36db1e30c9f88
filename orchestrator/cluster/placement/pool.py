"""Places waiting attempts on a sweep's GPUs in the order of their arrival. It calls nothing of Ray's."""

import math
from collections.abc import Iterable, Mapping

from orchestrator.cluster.placement.gpu import Gpu, Request
from orchestrator.cluster.placement.needs import Need, Needs
from orchestrator.cluster.placement.throughput import MAX_TRIALS
from orchestrator.cluster.resources import ROUNDING, Node, Tier
from trials.records import Ended, Usage


def most_trials_per_gpu(need: float, tier: Tier, nodes: Iterable[Node]) -> int:
    """Returns how many trials that each need this share of a GPU would fit in its memory and its CPUs."""
    by_cpus = (node["CPU"] / tier.cpus / node["GPU"] for node in nodes if tier.workers_on(node))
    return max(1, math.floor(min(MAX_TRIALS, 1 / need, max(by_cpus, default=1)) + ROUNDING))


class GpuPool:
    """An attempt that cannot start claims a GPU, which takes no later attempt. So none is starved."""

    def __init__(self) -> None:
        self.nodes: Mapping[str, Node] = {}
        self.waiting: list[Request] = []
        self.unplaced: list[Request] = []  # those of the waiting for which no GPU has room
        self._needs = Needs()
        self._gpus: dict[str, dict[str, Gpu]] = {}  # by the node, then by the id there
        self._claims: dict[Gpu, Request] = {}

    def add_gpu(self, node_id: str, gpu_id: str, environment: dict[str, str]) -> Gpu:
        """Adds a reserved GPU. One that the pool has had before keeps its trials and its measurements."""
        gpu = self._gpus.setdefault(node_id, {}).setdefault(gpu_id, Gpu(node_id, environment, self._needs))
        gpu.is_reserved = True
        return gpu

    def gpus_for(self, tier: Tier) -> list[Gpu]:
        able = (gpus for node_id, gpus in self._gpus.items() if tier.workers_on(self.nodes.get(node_id, {})))
        return [gpu for gpus in able for gpu in gpus.values() if gpu.is_reserved]

    def schedule(self) -> list[Request]:
        """Returns the requests that can start now."""
        self._claims, self.unplaced, started = {}, [], []
        for request in list(self.waiting):
            unclaimed = [gpu for gpu in self.gpus_for(request.tier) if gpu not in self._claims]
            with_room = [gpu for gpu in unclaimed if self._has_room(gpu, request)]
            gpu = min(with_room or unclaimed, key=lambda each: len(each.trials), default=None)
            if not with_room:
                self.unplaced.append(request)
            if gpu is not None and with_room and gpu.admit(request):
                self.waiting.remove(request)
                started.append(request)
                for each in self._trials_on(gpu.node_id):
                    each.has_shared_node |= self._is_shared(gpu.node_id)
            elif gpu is not None:
                self._claims[gpu] = request
        for gpu in (each for gpus in self._gpus.values() for each in gpus.values()):
            if gpu not in self._claims:
                gpu.hand_out_free_memory()
        return started

    def has_open_place(self, tier: Tier) -> bool:
        """Returns whether a trial of the smallest setting so far could start."""
        smallest = Request(tier, self._needs.smallest_setting())
        return any(gpu not in self._claims and self._has_room(gpu, smallest) for gpu in self.gpus_for(tier))

    def is_idle(self, gpu: Gpu) -> bool:
        return not gpu.trials and gpu not in self._claims

    def full_nodes(self, tier: Tier) -> list[str]:
        """Returns the nodes that could not run a trial of this tier on one more GPU, as for lack of CPUs."""
        usable = [gpu.node_id for gpu in self.gpus_for(tier)]
        return [
            node_id
            for node_id, node in self.nodes.items()
            if not tier.workers_on(node) or (usable.count(node_id) + 1) * tier.cpus > node["CPU"] + ROUNDING
        ]

    def on_usage(self, request: Request, usage: Usage, now: float) -> None:
        assert request.gpu is not None
        if request.setting is not None:
            self._needs.measure(request.setting, Need(usage.needed_bytes, usage.host_bytes))
        request.gpu.on_usage(request, usage, now)

    def on_ended(self, request: Request, ended: Ended) -> Ended:
        """Learns from an attempt's end. What sharing may have caused becomes the fault `share`."""
        assert request.gpu is not None
        if ended.fault == "share":
            larger = 2 * request.held * (request.gpu.memory_bytes or math.inf)
            self._needs.raise_to(request.setting, Need(larger, 0))
        elif ended.fault == "memory" and request.has_shared_node:
            self._needs.raise_to(request.setting, Need(math.inf, math.inf))
            return Ended("failed", ended.reason, "share", "It goes on where no GPU is shared")
        elif ended.outcome == "interrupted" and request.is_paused:
            return Ended("failed", "it lowered its GPU's throughput", "share", "It waits for another place")
        return ended

    def _has_room(self, gpu: Gpu, request: Request) -> bool:
        node = self.nodes[gpu.node_id]
        claimants = [each for claimed, each in self._claims.items() if claimed.node_id == gpu.node_id]
        together = [request, *claimants, *self._trials_on(gpu.node_id)]
        if not gpu.has_room(request) or sum(each.tier.cpus for each in together) > node["CPU"] + ROUNDING:
            return False
        # With one trial a GPU, the host's memory is as much the user's concern as without sharing.
        if not gpu.trials and not self._is_shared(gpu.node_id):
            return True
        return sum(self._needs.of(each.setting).host_bytes for each in together) <= node["memory"]

    def _trials_on(self, node_id: str) -> list[Request]:
        return [each for gpu in self._gpus[node_id].values() for each in gpu.trials]

    def _is_shared(self, node_id: str) -> bool:
        return any(len(gpu.trials) > 1 for gpu in self._gpus[node_id].values())

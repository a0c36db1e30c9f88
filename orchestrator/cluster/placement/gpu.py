"""Divides one GPU's memory among its trials, so that their shares never add up to more than the whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.cluster.placement.needs import Needs
from orchestrator.cluster.placement.throughput import Throughput
from orchestrator.cluster.resources import ROUNDING, Tier
from trials.records import Usage

MIN_NEED = 0.01
# A share is changed only by more than this factor, since each change empties the trial's cache.
WORTH_RESIZING = 1.1


@dataclass(eq=False)
class Request:
    """Stands for an attempt, from when it waits for a GPU until its process has ended."""

    tier: Tier
    setting: str | None  # None for a job that takes a GPU alone
    gpu: "Gpu | None" = None
    share: float = 0
    held: float = 0  # It is above `share` until the trial has confirmed a smaller one.
    has_begun: bool = False  # Its process runs.
    is_training: bool = False
    is_steady: bool = False  # Its neighbours have been the same, and all training, since its last report.
    is_paused: bool = False
    has_shared_node: bool = False


def shares(needs: Sequence[float], places: int) -> list[float]:
    """Scales the needs to fill the GPU. Vacant places keep their part, so that a newcomer need not wait."""
    total, largest = sum(needs), max(needs)
    vacant = max(0, min(places - len(needs), int((1 - total) / largest + ROUNDING)))
    return [need / (total + vacant * largest) for need in needs]


@dataclass(eq=False)
class Gpu:
    node_id: str
    environment: dict[str, str]
    needs: Needs
    is_reserved: bool = True
    memory_bytes: int | None = None  # Its first trial reports it.
    trials: list[Request] = field(default_factory=list)
    throughput: Throughput = field(default_factory=Throughput)

    def has_room(self, request: Request) -> bool:
        needed = sum(map(self._need, [*self.trials, request]))
        return len(self.trials) < self.throughput.places and needed <= 1 + ROUNDING

    def admit(self, request: Request) -> bool:
        """Adds a request that it has room for, or else lowers the others' shares and returns False."""
        wanted, free = self._wanted([*self.trials, request], self.throughput.places), self._free()
        if free + ROUNDING < max(self._need(request), wanted[request] / WORTH_RESIZING):
            for each in self.trials:
                each.share = min(each.share, wanted[each])
            return False
        request.gpu = self
        request.share = request.held = min(wanted[request], free)
        self.trials.append(request)
        self._unsettle()
        return True

    def hand_out_free_memory(self) -> None:
        # A place that is still vacant when all have reported has no taker.
        places = 0 if all(each.is_steady for each in self.trials) else self.throughput.places
        for each, wanted in self._wanted(self.trials, places).items():
            larger = min(wanted, each.share + self._free())
            if each.held == each.share and larger > each.share * WORTH_RESIZING:
                each.share = each.held = larger

    def on_usage(self, request: Request, usage: Usage, now: float) -> None:
        self.memory_bytes = usage.device_bytes
        if usage.share == request.share:
            request.held = request.share
        present = [each.setting or "" for each in self.trials]
        if request.is_steady:
            self.throughput.add(request.setting or "", present, usage, now)
            self.trials[-1].is_paused |= self.throughput.has_fallen(present)
        request.is_training = True
        request.is_steady = all(each.is_training and not each.is_paused for each in self.trials)

    def part_of(self, request: Request) -> float:
        """Returns the part of the GPU's time that a running trial is charged for."""
        return request.share / sum(each.share for each in self.trials if each.has_begun or each is request)

    def remove(self, request: Request) -> None:
        self.trials.remove(request)
        self._unsettle()

    def _unsettle(self) -> None:
        for each in self.trials:
            each.is_steady = False

    def _need(self, request: Request) -> float:
        if self.memory_bytes is None:
            return 1
        return min(1, max(MIN_NEED, self.needs.of(request.setting).device_bytes / self.memory_bytes))

    def _wanted(self, requests: Sequence[Request], places: int) -> dict[Request, float]:
        needs = [self._need(each) for each in requests]
        return dict(zip(requests, shares(needs, places), strict=True)) if needs else {}

    def _free(self) -> float:
        return 1 - sum(each.held for each in self.trials)

"""Leaves it to Ray where an attempt runs, and counts the device time that the attempt takes there."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.cluster.session import ClusterSession
from orchestrator.ledger.state import Attempt
from trials.records import DeviceUsed, Record, Usage
from trials.spec import Assignment


@dataclass(eq=False)
class Launch:
    attempt: Attempt
    assignment: Assignment
    bundles: list[dict[str, float]]
    node_id: str | None = None  # any node if None


class Placement:
    def __init__(self, session: ClusterSession) -> None:
        self.count = 0  # of the attempts that wait for resources or have them
        self._session = session
        self._ready: deque[Launch] = deque()

    def has_room(self) -> bool:
        """Returns whether to ask for another attempt. Asking no sooner lets each sample use every result."""
        return self.count < self._session.slots()

    def submit(self, attempt: Attempt, assignment: Assignment) -> None:
        self.count += 1
        bundles = [self._session.tiers[attempt.trial.tier].bundle] * assignment.spec.workers
        self._ready.append(Launch(attempt, assignment, bundles))

    def next_launch(self) -> Launch | None:
        return self._ready.popleft() if self._ready else None

    def on_records(self, launch: Launch, records: Sequence[Record], seconds: float) -> list[Record]:
        """Takes the records of an attempt's last `seconds`, and returns those for the controller."""
        needed = [each.needed_bytes / each.device_bytes for each in records if isinstance(each, Usage)]
        used = DeviceUsed(seconds * self._devices(launch), max(needed, default=None))
        return [used, *(each for each in records if not isinstance(each, Usage))]

    def instruct(self, launch: Launch, actor: Any) -> None:
        """Sends a running attempt what has been decided since its last records."""

    def on_end(self, launch: Launch, actor: Any = None) -> None:
        """Frees the attempt's place. `actor` is given if the attempt's process may still be running."""
        self.count -= 1

    def is_stranded(self, launch: Launch) -> bool:
        """Returns whether the attempt is bound to a node that is lost."""
        return False

    def close(self) -> None:
        pass

    def _devices(self, launch: Launch) -> float:
        """Returns how many devices the attempt has now. A worker without a GPU counts as one."""
        return sum(bundle.get("GPU", 1) for bundle in launch.bundles)

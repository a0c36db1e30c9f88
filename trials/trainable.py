"""The Ray side of a trial. The actor stays light, and is reused: the work runs in a process of its own."""

from typing import Any

from ray import tune

from trials.process import TrialProcess
from trials.records import Ended, Record
from trials.spec import TrialSpec

# An actor answers nothing, not even a stop, while it waits.
LONGEST_WAIT_SECONDS = 1.0


class TrialTrainable(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self._spec: TrialSpec = config["spec"]
        self._process: TrialProcess | None = None

    def step(self) -> dict[str, Any]:
        if self._process is None:
            self._process = TrialProcess("train", self._spec)
        records = self._process.next_records(LONGEST_WAIT_SECONDS)
        outcome = records[-1].outcome if records and isinstance(records[-1], Ended) else None
        if outcome is not None:
            self.cleanup()
        # A collapse or a divergence is left to the scheduler, which never sees a result that is done.
        return {"records": records, "done": outcome in ("completed", "failed")}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None


def test_winner(spec: TrialSpec) -> list[Record]:
    process = TrialProcess("test", spec)
    records: list[Record] = []
    try:
        while not (records and isinstance(records[-1], Ended)):
            records += process.next_records(LONGEST_WAIT_SECONDS)
    finally:
        process.close()
    return records

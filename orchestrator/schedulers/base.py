"""Defines the interface of a scheduler."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from orchestrator.config.schema.search_space import Params, Space
from orchestrator.config.schema.sections import SchedulerConfig, SearchConfig
from orchestrator.ledger.state import SweepState, Trial


@dataclass(frozen=True)
class Mutation:
    """Has a paused trial go on from its donor's checkpoint, with new values."""

    trial: Trial
    donor: Trial
    params: Params


class Scheduler:
    """Stops, pauses or mutates trials. A resume builds it anew and shows it the earlier scores in order.

    Args:
        config: The config's `scheduler` section.
    """

    # A stopped trial's reason begins with this.
    label: ClassVar[str] = "the scheduler"
    # Trials are then evaluated after each epoch, whatever their `eval_strategy`.
    compares_trials: ClassVar[bool] = True

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config

    def check(self, space: Space, search: SearchConfig) -> Iterable[tuple[str, str]]:
        """Yields a config key and its problem for each reason that the scheduler cannot work."""
        return ()

    def should_stop(self, trial: str, epochs: float, score: float) -> bool:
        """Takes in a score, and says whether its trial is to be stopped.

        Args:
            trial: Tells the trials apart. One that starts over at a smaller batch counts as new.
            epochs: The examples that the trial has seen, in epochs. It rises from call to call.
            score: The trial's latest score. It is finite, and higher is always better.
        """
        return False

    def on_progress(self, trial: str, fraction_done: float, train_loss: float) -> None:
        """Hears, before each score, how far its trial has come. The loss is nan if none was logged."""

    def forget(self, trial: str) -> None:
        """Hears that a trial's scores cannot win: it has diverged, collapsed, failed or started over."""

    def evaluation_epochs(self) -> list[float]:
        """Returns points, in epochs, at which trials are evaluated as well as at the end of each epoch."""
        return []

    def pause_at(self, trial: Trial) -> float | None:
        """Returns the epoch at which the trial next waits for all the others, which ends a round."""
        return None

    def on_round_end(self, state: SweepState, space: Space, seed: int) -> list[Mutation]:
        """Returns the changes to the paused trials. A kill may repeat the call, so it must answer alike."""
        return []

"""Defines the interface of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from orchestrator.config.schema.search_space import Params, Space
from orchestrator.search.samplers.observations import Evidence, Observation


class Sampler(ABC):
    """Chooses each trial's values. A resume builds it anew and shows it the earlier trials in order.

    Args:
        space: The values that each swept key may take.
        seed: The sweep's `search.seed`.
    """

    # After this many samples that repeat earlier trials, the trial's values are chosen at random.
    max_retries: ClassVar[float] = 3
    # Set this if `sample` advances a state of its own. A resume then repeats the earlier calls too.
    is_replayed: ClassVar[bool] = False
    # Evidence is gathered only for a sampler that sets this.
    takes_evidence: ClassVar[bool] = False

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.seed = seed

    @abstractmethod
    def sample(self, trials: Sequence[Observation], seed: int, retry: int) -> Params | None:
        """Returns a value for each key that applies, or None if the sampler has no more.

        Args:
            trials: The trials so far, the running ones included. A higher score is always better.
            seed: A seed for this one call, which is the same after a resume.
            retry: How many samples for this trial have been refused as repeats.
        """

    def learn_from(self, evidence: Evidence) -> None:  # noqa: B027
        """Hears, before any trial, of the usual learning rate and of earlier sweeps."""

    def on_trial_added(self, trial: Observation) -> None:  # noqa: B027
        """Hears of a new trial, whose values may also come from a warm start."""

    def on_trial_finished(self, trial: Observation) -> None:  # noqa: B027
        """Hears that a trial has its final outcome."""

"""Samples each key independently."""

from collections.abc import Sequence

import optuna

from orchestrator.config.schema.search_space import Params
from orchestrator.search.samplers.base import Sampler
from orchestrator.search.samplers.distributions import Distributions
from orchestrator.search.samplers.observations import Observation


class RandomSampler(Sampler):
    def sample(self, trials: Sequence[Observation], seed: int, retry: int) -> Params:
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        return Distributions(self.space).sample(study.ask())

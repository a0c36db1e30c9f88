"""Tries every combination of values."""

import math
from collections.abc import Sequence

from orchestrator.config.schema.search_space import Params, Space, grid
from orchestrator.search.samplers.base import Sampler
from orchestrator.search.samplers.observations import Observation


class GridSampler(Sampler):
    max_retries = math.inf  # after a resume, it walks past the points that have been tried

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._points = grid(space)

    def sample(self, trials: Sequence[Observation], seed: int, retry: int) -> Params | None:
        return next(self._points, None)

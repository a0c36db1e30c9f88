"""Chooses each trial's values. They depend only on the seed and the ledger, so a resume changes none."""

import json
from collections.abc import Sequence

import numpy
import optuna

from orchestrator.config.schema.search_space import Params, Space, grid, grid_size
from orchestrator.config.schema.sections import SearchConfig
from orchestrator.ledger.state import Trial
from orchestrator.search.samplers.distributions import Distributions
from orchestrator.search.samplers.gp import GaussianProcess
from orchestrator.search.samplers.observations import Observation
from orchestrator.search.samplers.tpe import Tpe
from trials.spec import Goal

# After this many draws that were all tried before, a model gives way to random draws.
MAX_REPEATED_DRAWS = 3
# Its fit grows with the cube of the trials, and by then TPE has enough to go on.
MAX_GAUSSIAN_TRIALS = 100


def key_of(params: Params) -> str:
    return json.dumps(params, sort_keys=True)


class Searcher:
    def __init__(self, parameters: Space, config: SearchConfig, goal: Goal, first: Sequence[Params]) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._config = config
        self._sign = 1 if goal == "maximize" else -1
        self._first = first
        self._grid = grid(parameters) if config.method == "grid" else None
        self._size = grid_size(parameters)
        self._axes = Distributions(parameters)
        self._tpe = Tpe(self._axes) if config.method in ("tpe", "gp") else None
        self._gaussian = GaussianProcess(self._axes, config.seed) if config.method == "gp" else None
        self._tried: set[str] = set()
        self._trials: dict[str, Observation] = {}

    def suggest(self) -> Params | None:
        """Values that no trial has had. None when there are no more."""
        if len(self._tried) >= self._size:
            return None
        if waiting := [each for each in self._first if key_of(each) not in self._tried]:
            return waiting[0]
        if self._grid is not None:
            return next((each for each in self._grid if key_of(each) not in self._tried), None)
        draw = 0
        while key_of(params := self._draw(draw)) in self._tried:
            draw += 1
        return params

    def note_created(self, trial: Trial) -> None:
        self._tried.add(key_of(trial.params))
        self._trials[trial.id] = Observation(trial.params)
        if self._tpe is not None:
            self._tpe.note_created(trial.id, trial.params)

    def note_started(self, trial: Trial) -> None:
        if trial.score is None:  # scores at a batch size that it has given up count no more
            self._trials[trial.id] = Observation(self._trials[trial.id].params)

    def note_evaluated(self, trial: Trial, compare_at: int | None) -> None:
        if trial.score is not None:
            self._trials[trial.id].note_score(self._sign * trial.score, compare_at)

    def note_finished(self, trial: Trial) -> None:
        self._trials[trial.id].outcome = trial.outcome
        if self._tpe is not None:
            self._tpe.note_finished(trial.id, self._trials[trial.id])

    def _draw(self, draw: int) -> Params:
        entropy = [self._config.seed, len(self._tried), draw]
        seed = int(numpy.random.SeedSequence(entropy).generate_state(1)[0])
        if self._tpe is None or draw >= MAX_REPEATED_DRAWS:
            return self._axes.draw(optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask())
        # Asked again, the process would give the same answer.
        if self._gaussian is not None and draw == 0 and len(self._trials) < MAX_GAUSSIAN_TRIALS:
            return self._gaussian.draw(list(self._trials.values()), seed) or self._tpe.draw(seed)
        return self._tpe.draw(seed)

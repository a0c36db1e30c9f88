"""Chooses each trial's values. They depend only on the seed and the ledger, so a resume changes none."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from orchestrator.config.schema import SearchConfig
from orchestrator.config.space import Choice, Range, grid
from orchestrator.sweep.state import Trial
from trials.spec import Goal

Params = dict[str, Any]
Space = Mapping[str, Choice | Range]

# After this many draws that were all tried before, TPE gives way to random draws.
MOST_REPEATED_DRAWS = 3
FEWEST_RANDOM_TRIALS, MOST_RANDOM_TRIALS = 4, 10


def key_of(params: Params) -> str:
    return json.dumps(params, sort_keys=True)


class Search:
    def __init__(self, parameters: Space, config: SearchConfig, goal: Goal) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._parameters = parameters
        self._config = config
        self._distributions = {key: _distribution(space) for key, space in parameters.items()}
        self._grid = grid(parameters) if config.method == "grid" else None
        self._size = math.prod(map(_count, parameters.values()))
        self._study = optuna.create_study(direction=goal)
        self._tried: set[str] = set()
        self._open: dict[str, optuna.Trial] = {}

    def suggest(self) -> Params | None:
        """Values that no trial has had. None when there are no more."""
        if len(self._tried) >= self._size:
            return None
        if self._grid is not None:
            return next((each for each in self._grid if key_of(each) not in self._tried), None)
        draw = 0
        while key_of(params := self._draw(draw)) in self._tried:
            draw += 1
        return params

    def note_created(self, trial: Trial) -> None:
        self._tried.add(key_of(trial.params))
        if self._config.method == "tpe":
            self._study.enqueue_trial(
                {key: self._encoded(key, trial.params[key]) for key in self._parameters}
            )
            self._open[trial.id] = self._study.ask(self._distributions)

    def note_finished(self, trial: Trial) -> None:
        asked = self._open.pop(trial.id, None)
        if asked is None:
            return
        # TPE ignores a failed trial, and would come back to the same place. A constraint keeps it away.
        is_infeasible = trial.outcome in ("collapsed", "diverged")
        asked.set_constraint("trains", float(is_infeasible))
        if trial.outcome == "completed" and trial.score is not None:
            self._study.tell(asked, trial.score)
        elif trial.outcome == "failed":
            self._study.tell(asked, state=TrialState.FAIL)
        else:
            if trial.score is not None and not is_infeasible:
                asked.report(trial.score, trial.examples_seen)
            self._study.tell(asked, state=TrialState.PRUNED)

    def _draw(self, draw: int) -> Params:
        entropy = [self._config.seed, len(self._tried), draw]
        seed = int(numpy.random.SeedSequence(entropy).generate_state(1)[0])
        study = self._study
        if self._config.method == "tpe" and draw < MOST_REPEATED_DRAWS:
            random_trials = min(max(FEWEST_RANDOM_TRIALS, 2 * len(self._parameters)), MOST_RANDOM_TRIALS)
            study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials)
        else:
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        drawn = study.ask(self._distributions)
        study.tell(drawn, state=TrialState.FAIL)  # it counts only once it has become a trial
        return {key: self._decoded(key, drawn.params[key]) for key in self._parameters}

    def _encoded(self, key: str, value: Any) -> Any:
        space = self._parameters[key]
        if isinstance(space, Range):
            return value
        return [key_of({key: each}) for each in space.values].index(key_of({key: value}))

    def _decoded(self, key: str, value: Any) -> Any:
        space = self._parameters[key]
        return value if isinstance(space, Range) else space.values[value]


def _distribution(space: Choice | Range) -> BaseDistribution:
    if isinstance(space, Choice):  # by position, as Optuna takes no lists or mappings as values
        return CategoricalDistribution(range(len(space.values)))
    if space.integer:
        return IntDistribution(int(space.min), int(space.max), log=space.log)
    return FloatDistribution(space.min, space.max, log=space.log)


def _count(space: Choice | Range) -> float:
    if isinstance(space, Choice):
        return len({key_of({"": each}) for each in space.values})
    return space.max - space.min + 1 if space.integer or space.min == space.max else math.inf

"""Chooses each trial's values. They depend only on the seed and the ledger, so a resume changes none."""

import json
from collections.abc import Sequence
from typing import Any

import numpy
import optuna
from optuna.trial import TrialState

from orchestrator.config.schema import SearchConfig
from orchestrator.config.space import Choice, Params, Range, Space, applies, count, grid, grid_size, index_of
from orchestrator.sweep.state import Trial
from trials.spec import Goal

# After this many draws that were all tried before, TPE gives way to random draws.
MOST_REPEATED_DRAWS = 3
FEWEST_RANDOM_TRIALS, MOST_RANDOM_TRIALS = 4, 10


def key_of(params: Params) -> str:
    return json.dumps(params, sort_keys=True)


class Search:
    def __init__(self, parameters: Space, config: SearchConfig, goal: Goal, first: Sequence[Params]) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._parameters = parameters
        self._config = config
        self._first = first
        self._grid = grid(parameters) if config.method == "grid" else None
        self._size = grid_size(parameters)
        self._study = optuna.create_study(direction=goal)
        self._tried: set[str] = set()
        self._open: dict[str, optuna.Trial] = {}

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
        if self._config.method == "tpe":
            space = self._parameters
            self._study.enqueue_trial(
                {key: _as_optuna_has_it(space[key], each) for key, each in trial.params.items()}
            )
            self._open[trial.id] = self._study.ask()
            self._asked_of(self._open[trial.id])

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
        asked = study.ask()
        params = self._asked_of(asked)
        study.tell(asked, state=TrialState.FAIL)  # it counts only once it has become a trial
        return params

    def _asked_of(self, asked: optuna.Trial) -> Params:
        params: Params = {}
        for key, space in self._parameters.items():
            if not applies(space, params):
                continue
            if isinstance(space, Choice):  # by position, as Optuna takes no lists or mappings as values
                params[key] = space.values[asked.suggest_categorical(key, range(len(space.values)))]
            elif space.step:
                params[key] = space.at(asked.suggest_int(key, 0, int(count(space)) - 1))
            elif space.integer:
                params[key] = asked.suggest_int(key, int(space.min), int(space.max), log=space.log)
            else:
                params[key] = asked.suggest_float(key, space.min, space.max, log=space.log)
        return params


def _as_optuna_has_it(space: Choice | Range, value: Any) -> Any:
    if isinstance(space, Choice):
        return index_of(value, space.values)
    return round((value - space.min) / space.step) if space.step else value

"""Optuna's TPE, over a history of bounded length."""

import heapq

import optuna
from optuna.trial import TrialState

from orchestrator.config.schema.search_space import Params
from orchestrator.search.samplers.distributions import Distributions
from orchestrator.search.samplers.observations import Observation

MIN_RANDOM_TRIALS, MAX_RANDOM_TRIALS = 4, 10
# A draw takes longer with every trial that it knows. From 250 on, TPE's good group is the best 25 anyway.
BEST_KEPT, LATEST_KEPT, MAX_REMEMBERED = 25, 225, 400


class Tpe:
    def __init__(self, axes: Distributions) -> None:
        self._axes = axes
        self._study = optuna.create_study(direction="maximize")
        self._open: dict[str, tuple[optuna.Trial, Params]] = {}
        self._remembered = 0

    def draw(self, seed: int) -> Params:
        keys = len(self._axes.distributions)
        random_trials = min(max(MIN_RANDOM_TRIALS, 2 * keys), MAX_RANDOM_TRIALS)
        self._study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials)
        asked = self._study.ask()
        params = self._axes.draw(asked)
        self._study.tell(asked, state=TrialState.FAIL)  # it counts only once it has become a trial
        return params

    def note_created(self, trial_id: str, params: Params) -> None:
        self._study.enqueue_trial(self._axes.places(params))
        asked = self._study.ask()
        self._axes.draw(asked)
        self._open[trial_id] = asked, params

    def note_finished(self, trial_id: str, trial: Observation) -> None:
        asked, _ = self._open.pop(trial_id)
        # TPE ignores a failed trial, and would come back to the same place. A constraint keeps it away.
        asked.set_constraint("trains", float(trial.is_infeasible))
        if trial.outcome == "completed" and trial.score is not None:
            self._study.tell(asked, trial.score)
        elif trial.outcome == "failed":
            self._study.tell(asked, state=TrialState.FAIL)
        else:
            if trial.score is not None and not trial.is_infeasible:
                # By the rung: a large batch sees a few more examples before it gets there.
                asked.report(trial.score, trial.reached)
            self._study.tell(asked, state=TrialState.PRUNED)
        self._remembered += 1
        if self._remembered >= MAX_REMEMBERED:
            self._forget_the_old_and_weak()

    def _forget_the_old_and_weak(self) -> None:
        known = self._study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        completed = (each for each in known if each.state == TrialState.COMPLETE)
        best = heapq.nlargest(BEST_KEPT, completed, key=lambda each: each.values[0])
        numbers = {each.number for each in [*best, *known[-LATEST_KEPT:]]}
        self._study = optuna.create_study(direction="maximize")
        self._study.add_trials(each for each in known if each.number in numbers)
        self._remembered = len(numbers)
        for trial_id, (_, params) in self._open.items():
            self.note_created(trial_id, params)

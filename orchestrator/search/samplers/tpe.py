"""Samples with Optuna's TPE, over a history of bounded length."""

import heapq
from collections.abc import Sequence

import optuna
from optuna.trial import TrialState

from orchestrator.config.schema.search_space import Params
from orchestrator.search.samplers.observations import Observation
from orchestrator.search.samplers.study import StudySampler

MIN_RANDOM_TRIALS, MAX_RANDOM_TRIALS = 4, 10
# A sample takes longer with every trial that it knows. From 250 on, TPE's good group is the best 25 anyway.
BEST_KEPT, LATEST_KEPT, MAX_REMEMBERED = 25, 225, 400


class TpeSampler(StudySampler):
    _remembered = 0

    def sample(self, trials: Sequence[Observation], seed: int, retry: int) -> Params:
        random_trials = min(max(MIN_RANDOM_TRIALS, 2 * len(self.space)), MAX_RANDOM_TRIALS)
        self.study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials)
        asked = self.study.ask()
        params = self.distributions.sample(asked)
        self.study.tell(asked, state=TrialState.FAIL)  # it counts only once it has become a trial
        return params

    def on_trial_finished(self, trial: Observation) -> None:
        super().on_trial_finished(trial)
        self._remembered += 1
        if self._remembered >= MAX_REMEMBERED:
            self._trim_history()

    def _trim_history(self) -> None:
        known = self.study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        completed = (each for each in known if each.state == TrialState.COMPLETE)
        best = heapq.nlargest(BEST_KEPT, completed, key=lambda each: each.values[0])
        numbers = {each.number for each in [*best, *known[-LATEST_KEPT:]]}
        self.study = optuna.create_study(direction="maximize")
        self.study.add_trials(each for each in known if each.number in numbers)
        self._remembered = len(numbers)
        for trial in self.running:
            self.on_trial_added(trial)

"""Keeps an Optuna study in step with the sweep's trials, for the samplers that learn from one."""

import optuna
from optuna.trial import TrialState

from orchestrator.config.schema.search_space import Space
from orchestrator.search.samplers.base import Sampler
from orchestrator.search.samplers.distributions import Distributions
from orchestrator.search.samplers.observations import Observation


class StudySampler(Sampler):
    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self.distributions = Distributions(space)
        self.study = optuna.create_study(direction="maximize")
        self.running: dict[Observation, optuna.Trial] = {}

    def on_trial_added(self, trial: Observation) -> None:
        self.study.enqueue_trial(self.distributions.encode(trial.params))
        self.running[trial] = self.study.ask()
        self.distributions.sample(self.running[trial])

    def on_trial_finished(self, trial: Observation) -> None:
        asked = self.running.pop(trial)
        # TPE ignores a failed trial, and would come back to the same place. A constraint keeps it away.
        asked.set_constraint("trains", float(trial.is_infeasible))
        if trial.outcome == "completed" and trial.score is not None:
            self.study.tell(asked, trial.score)
        elif trial.outcome == "failed":
            self.study.tell(asked, state=TrialState.FAIL)
        else:
            if trial.score is not None and not trial.is_infeasible:
                # The step is the rung, as a large batch sees a few more examples before it gets there.
                asked.report(trial.score, trial.reached)
            self.study.tell(asked, state=TrialState.PRUNED)

"""Chooses each trial's values. They depend only on the seed and the ledger, so a resume changes none."""

import itertools
import json
from collections.abc import Sequence

import numpy

from orchestrator.config.schema.search_space import Params, grid_size
from orchestrator.ledger import events
from orchestrator.ledger.state import Trial
from orchestrator.search.samplers.base import Sampler
from orchestrator.search.samplers.observations import Observation
from orchestrator.search.samplers.random import RandomSampler
from trials.records import Evaluated, Started
from trials.spec import Goal


class Searcher:
    """Wraps a sampler with what all need: the warm start, seeds, and the rule that no setting is repeated."""

    def __init__(self, sampler: Sampler, goal: Goal, first: Sequence[Params]) -> None:
        self._sampler = sampler
        self._fallback = RandomSampler(sampler.space, sampler.seed)
        self._sign = 1 if goal == "maximize" else -1
        self._first = first
        self._size = grid_size(sampler.space)
        self._tried: set[str] = set()
        self._by_id: dict[str, Observation] = {}
        self._has_suggested = False
        self.trials: list[Observation] = []
        self.end_reason: str | None = None

    def suggest(self) -> Params | None:
        """Returns values that no trial has had, or else None, and `end_reason` then says why."""
        self._has_suggested = True
        if len(self._tried) >= self._size:
            self.end_reason = "every setting in the space has been tried"
            return None
        candidates = itertools.chain(self._first, map(self._sample, itertools.count()))
        params = next(each for each in candidates if each is None or _key_of(each) not in self._tried)
        self.end_reason = "every setting that the sampler offers has been tried" if params is None else None
        return params

    def observe(self, trial: Trial, event: events.TrialEvent) -> None:
        match event:
            case events.TrialCreated():
                if self._sampler.is_replayed and not self._has_suggested:
                    self.suggest()
                self._has_suggested = False
                self._tried.add(_key_of(trial.params))
                self._by_id[trial.id] = Observation(trial.params)
                self.trials.append(self._by_id[trial.id])
                self._sampler.on_trial_added(self._by_id[trial.id])
            case events.Reported(record=Started()) if trial.score is None:
                # Scores at a batch size that the trial has given up count no more.
                self._by_id[trial.id].score, self._by_id[trial.id].curve = None, {}
            case events.Reported(record=Evaluated() as evaluated) if trial.score is not None:
                self._by_id[trial.id].add_score(self._sign * trial.score, evaluated.compare_at)
            case events.TrialEnded() if trial.is_finished:
                self._by_id[trial.id].outcome = trial.outcome
                self._sampler.on_trial_finished(self._by_id[trial.id])

    def _sample(self, retry: int) -> Params | None:
        entropy = [self._sampler.seed, len(self._tried), retry]
        seed = int(numpy.random.SeedSequence(entropy).generate_state(1)[0])
        sampler = self._sampler if retry < self._sampler.max_retries else self._fallback
        return sampler.sample(self.trials, seed, retry)


def _key_of(params: Params) -> str:
    return json.dumps(params, sort_keys=True)

"""Chooses each trial's values. They depend only on the seed and the ledger, so a resume changes none."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy

from orchestrator.config.schema.search_space import Params, applies, fits_in, grid_size, index_of
from orchestrator.ledger import events
from orchestrator.ledger.state import Trial
from orchestrator.search.samplers.base import Sampler
from orchestrator.search.samplers.observations import Observation
from orchestrator.search.samplers.random import RandomSampler
from trials.spec import Goal


class Searcher:
    """Wraps a sampler with what all need: the warm start, seeds, and the rule that no setting is repeated."""

    def __init__(self, sampler: Sampler, goal: Goal, first: Sequence[Params]) -> None:
        self._sampler = sampler
        self._space = space = sampler.space
        self._fallback = RandomSampler(space, sampler.seed)
        self._goal = goal
        self._first = first
        self._size = grid_size(space)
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
        candidates = itertools.chain(self._untried_first(), map(self._sample, itertools.count()))
        params = next(each for each in candidates if each is None or _key_of(each) not in self._tried)
        self.end_reason = "every setting that the sampler offers has been tried" if params is None else None
        return params

    def observe(self, trial: Trial, event: events.TrialEvent) -> None:
        if isinstance(event, events.TrialCreated):
            if self._sampler.is_replayed and not self._has_suggested and trial.reused_from is None:
                self.suggest()
            self._has_suggested = False
            # The values of linked keys follow from the others.
            params = {key: value for key, value in trial.params.items() if key in self._space}
            self._tried.add(_key_of(params))
            self._by_id[trial.id] = Observation(params)
            self.trials.append(self._by_id[trial.id])
            self._sampler.on_trial_added(self._by_id[trial.id])
        self._by_id[trial.id].update(trial, event, self._goal)
        if isinstance(event, events.TrialEnded) and trial.is_finished:
            self._sampler.on_trial_finished(self._by_id[trial.id])

    def _untried_first(self) -> Iterator[Params]:
        for given in self._first:
            if fits_in(self._space, given):
                yield given
            elif not any(_includes(each.params, given) for each in self.trials):
                yield self._completed(given)

    def _completed(self, given: Params) -> Params:
        """Samples the keys that a first setting leaves open."""
        always = {key: replace(each, when={}) for key, each in self._space.items()}
        values = RandomSampler(always, 0).sample([], self._seed(0), 0)
        # A sampler that walks a sequence of its own would lose a point of it.
        if not self._sampler.is_replayed and self._sampler.max_retries < math.inf:
            values |= self._sample(0) or {}
        params: Params = {}
        for key, each in self._space.items():
            if applies(each, params):
                params[key] = (values | given)[key]
        return params

    def _sample(self, retry: int) -> Params | None:
        sampler = self._sampler if retry < self._sampler.max_retries else self._fallback
        return sampler.sample(self.trials, self._seed(retry), retry)

    def _seed(self, retry: int) -> int:
        entropy = [self._sampler.seed, len(self._tried), retry]
        return int(numpy.random.SeedSequence(entropy).generate_state(1)[0])


def _includes(params: Params, part: Params) -> bool:
    return all(key in params and index_of(params[key], [value]) is not None for key, value in part.items())


def _key_of(params: Params) -> str:
    return json.dumps(params, sort_keys=True)

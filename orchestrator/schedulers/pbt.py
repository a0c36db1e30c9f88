"""Runs population-based training: after each round, the weakest trials go on from the strongest, mutated."""

import math
import random
from collections.abc import Iterator
from typing import Any

from orchestrator.config.schema.search_space import Choice, Range, Space, count, index_of
from orchestrator.config.schema.sections import SearchConfig
from orchestrator.config.schema.training_arguments import MUTABLE
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.schedulers.base import Mutation, Scheduler

REPLACED_SHARE = 0.25
FACTORS = (0.8, 1.25)
# A log range may span decades, which a few rounds of the factors above would never cross.
LOG_RANGE_SHARE = 0.1


class PbtScheduler(Scheduler):
    def check(self, space: Space, search: SearchConfig) -> Iterator[tuple[str, str]]:
        if not set(MUTABLE) & set(space):
            yield "scheduler.type", f"pbt has nothing to mutate. Sweep one of {', '.join(MUTABLE)}"
        if self.config.grace_epochs % 1:
            yield "scheduler.grace_epochs", "pbt compares trials after whole epochs. Give a whole number"
        if search.finalists:
            yield "search.finalists", "a pbt trial's values change as it runs, so it cannot be rerun"

    def pause_at(self, trial: Trial) -> float:
        return (trial.rounds + 1) * self.config.grace_epochs

    def on_round_end(self, state: SweepState, space: Space, seed: int) -> list[Mutation]:
        def latest(trial: Trial) -> tuple[bool, bool, float]:
            is_finite = trial.last_score is not None and math.isfinite(trial.last_score)
            return not is_finite, trial.is_unverified, state.sort_key(trial.last_score) if is_finite else 0

        living = sorted((trial for trial in state.trials.values() if not trial.is_finished), key=latest)
        if len(living) < 2:
            return []
        share = math.ceil(len(living) * REPLACED_SHARE)
        # Its saved weights may be the winner's, although it has fallen back since.
        scored = [trial for trial in state.trials.values() if trial.score is not None]
        leader = min(scored, key=lambda each: (each.is_unverified, state.sort_key(each.score)), default=None)
        found = []
        for trial in living[-share:]:
            rng = random.Random(f"{seed}/{state.round}/{trial.id}")
            donor = rng.choice(living[:share])
            if trial is not leader and latest(donor) < latest(trial):
                changed = {
                    key: _perturbed(space[key], each, rng)
                    for key, each in donor.params.items()
                    if key in MUTABLE and key in space
                }
                # A key that decides whether others are swept stays, or the trial would leave the space.
                free = {
                    key: each
                    for key, each in changed.items()
                    if not any(key in other.when for other in space.values())
                }
                found.append(Mutation(trial, donor, donor.params | free))
        return found


def _perturbed(space: Choice | Range, value: Any, rng: random.Random) -> Any:
    if isinstance(space, Choice):
        ordered = sorted(space.values)
        return ordered[_neighbour(index_of(value, ordered) or 0, len(ordered), rng)]
    if space.step:
        return space.at(_neighbour(round((value - space.min) / space.step), int(count(space)), rng))
    factors = FACTORS
    if space.log:
        widest = max(FACTORS[1], (space.max / space.min) ** LOG_RANGE_SHARE)
        factors = (1 / widest, widest)
    options = [value * factor for factor in factors] if value else [(space.max - space.min) * LOG_RANGE_SHARE]
    inside = [min(max(each, space.min), space.max) for each in options]
    return rng.choice([each for each in inside if each != value] or inside)


def _neighbour(position: int, size: int, rng: random.Random) -> int:
    return rng.choice([each for each in (position - 1, position + 1) if 0 <= each < size] or [position])

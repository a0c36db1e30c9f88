"""Population-based training: after each round the weakest trials go on from the strongest, mutated."""

import math
import random
from dataclasses import dataclass
from typing import Any

from orchestrator.config.schema.search_space import Choice, Params, Range, Space, count, index_of
from orchestrator.config.validation.search import MUTABLE
from orchestrator.ledger.state import SweepState, Trial

REPLACED_SHARE = 0.25
FACTORS = (0.8, 1.25)
# A log range may span decades, which a few rounds of the factors above would never cross.
LOG_RANGE_SHARE = 0.1


@dataclass(frozen=True)
class Mutation:
    trial: Trial
    donor: Trial
    params: Params


def mutations(state: SweepState, parameters: Space, seed: int) -> list[Mutation]:
    """The same whenever they are asked for in one round, so a kill while they are applied changes nothing."""

    def latest(trial: Trial) -> float:
        is_finite = trial.last_score is not None and math.isfinite(trial.last_score)
        return state.sort_key(trial.last_score) if is_finite else math.inf

    living = sorted((trial for trial in state.trials.values() if not trial.is_finished), key=latest)
    if len(living) < 2:
        return []
    share = math.ceil(len(living) * REPLACED_SHARE)
    # Its saved weights may be the winner's, although it has fallen back since.
    scored = [trial for trial in state.trials.values() if trial.score is not None]
    leader = min(scored, key=lambda trial: state.sort_key(trial.score), default=None)
    found = []
    for trial in living[-share:]:
        draw = random.Random(f"{seed}/{state.round}/{trial.id}")
        donor = draw.choice(living[:share])
        if trial is not leader and latest(donor) < latest(trial):
            changed = {
                key: _perturbed(parameters[key], each, draw)
                for key, each in donor.params.items()
                if key in MUTABLE
            }
            # A key that decides whether others are swept stays, or the trial would leave the space.
            free = {
                key: each
                for key, each in changed.items()
                if not any(key in space.when for space in parameters.values())
            }
            found.append(Mutation(trial, donor, donor.params | free))
    return found


def _perturbed(space: Choice | Range, value: Any, draw: random.Random) -> Any:
    if isinstance(space, Choice):
        ordered = sorted(space.values)
        return ordered[_neighbour(index_of(value, ordered) or 0, len(ordered), draw)]
    if space.step:
        return space.at(_neighbour(round((value - space.min) / space.step), int(count(space)), draw))
    factors = FACTORS
    if space.log:
        widest = max(FACTORS[1], (space.max / space.min) ** LOG_RANGE_SHARE)
        factors = (1 / widest, widest)
    options = [value * factor for factor in factors] if value else [(space.max - space.min) * LOG_RANGE_SHARE]
    inside = [min(max(each, space.min), space.max) for each in options]
    return draw.choice([each for each in inside if each != value] or inside)


def _neighbour(position: int, size: int, draw: random.Random) -> int:
    return draw.choice([each for each in (position - 1, position + 1) if 0 <= each < size] or [position])

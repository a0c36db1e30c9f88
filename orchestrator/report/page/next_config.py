"""Writes the config to try next, from what a sweep has found."""

import math
import re
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.config.parsing.env_vars import escape
from orchestrator.config.schema.plain_data import as_plain_data
from orchestrator.config.schema.script_names import trainer_name
from orchestrator.config.schema.search_space import (
    MAX_TRIALS,
    Choice,
    Range,
    Space,
    as_sampled,
    count,
    extremes,
    fits_in,
    grid,
    grid_size,
    holds,
)
from orchestrator.config.schema.sections import MAX_SEED
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.report.formatting import short_list
from orchestrator.report.page.charts.importance import identity
from orchestrator.report.page.config_text import config_text
from orchestrator.report.page.next_space import Limits, Result, around, by_value, lists_numbers, next_space
from trials.tasks import is_custom_trainer

USUAL_MAX_LENGTH = 512  # Many models have no more positions, and the ledger does not say if this one has.
FINALISTS, MORE_SEEDS, MAX_SEEDS = 3, 2, 100
_LENGTH = re.compile(r"max_\w*len(gth)?$|block_size$", re.IGNORECASE)
# A longer schedule is behind at first, so an early stop says nothing about these.
_SCHEDULE = ("num_train_epochs", "max_steps", "warmup_steps", "lr_scheduler_type")

Entry = dict[str, Any]  # of `parameters`, as it is stored and written
Evidence = list[tuple[Trial, float]]  # best first, each with its loss


@dataclass(frozen=True)
class Change:
    before: Choice | Range
    after: Choice | Range
    reason: str


@dataclass(frozen=True)
class NextConfig:
    yaml: str
    limits: list[str]  # where it may need an edit
    changes: dict[str, Change]  # by each key that is sampled
    about: list[str]


def next_config(state: SweepState) -> NextConfig | None:
    """Returns None if there is no winner, or nothing was swept."""
    entries, winner = state.config["parameters"], state.winner()
    spaces = {key: _space(entry) for key, entry in entries.items() if "from" not in entry}
    if winner is None or all(count(space) == 1 for space in spaces.values()):
        return None
    evidence, config = _evidence(state), deepcopy(state.config)
    changes = _changes(state, spaces, evidence)
    new = {key: change.after for key, change in changes.items()}
    config["parameters"] |= as_plain_data(new)
    about = [f"It rests on {len(evidence):,} trial{'s' * (len(evidence) != 1)}."]
    about += _begin_at(winner, config, new, entries) + _reuse(config)
    search, target = config["search"], config["metric"]["target"]
    if search["method"] != "grid":
        search["seed"] = (search["seed"] + 1) % MAX_SEED  # The same seed would draw the same settings.
    elif search["max_trials"] >= grid_size(spaces):
        del search["max_trials"]
    if target is not None and any(loss <= state.sort_key(target) for _, loss in evidence):
        config["metric"]["target"] = None
        about.append("It has no metric.target, which was reached.")
    if _is_all_tried(state, new):
        about.append(f"Every setting in it has been tried{_add_reruns(config)}.")
    unchecked = [key for key, change in changes.items() if _is_unchecked(state, key, change)]
    limits = [f"Check that your model and code take the new values of {', '.join(unchecked)}."]
    return NextConfig(*config_text(config, limits if unchecked else [], state.written), changes, about)


def _begin_at(winner: Trial, config: dict[str, Any], spaces: Space, earlier: dict[str, Entry]) -> list[str]:
    """Points the search at the winner's values, in the way that its method reads, and says so."""
    search = config["search"]
    best = {key: value for key, value in escape(winner.params).items() if key in spaces}
    search["start_with"] = []  # These have had their turn, and may lie outside the new space.
    if search["method"] == "gp":
        # A key that the winner did not have keeps its earlier guess.
        guesses = {key: entry["guess"] for key, entry in earlier.items() if "guess" in entry} | best
        for key, value in guesses.items():
            if _is_tuned(key, spaces[key]) and holds(spaces[key], value):
                config["parameters"][key]["guess"] = as_sampled(spaces[key], value)
        return [f"Its guesses are the values of trial {winner.id}."]
    if search["method"] == "grid" or not fits_in(spaces, best):
        return []
    search["start_with"] = [best]
    return [f"It starts with the values of trial {winner.id}."]


def _reuse(config: dict[str, Any]) -> list[str]:
    if config["scheduler"]["type"] == "pbt":  # It trains its whole population together.
        return []
    if "reuse" not in config["search"]:
        return ["An earlier release ran this sweep, so its trials cannot be reused."]
    config["search"]["reuse"] = True
    return ["With search.reuse, the completed trials that lie in its space need not train again."]


def _space(entry: Entry) -> Choice | Range:
    when, step = entry.get("when", {}), entry.get("step")
    if "values" in entry:
        return Choice(entry["values"], when)
    return Range(entry["min"], entry["max"], entry["log"], type(entry["min"]) is int, step, when)


def _name(key: str) -> str:
    return trainer_name(key) or key.rpartition(".")[2]


def _is_tuned(key: str, space: Choice | Range) -> bool:
    return count(space) > 1 and not _name(key).endswith("seed")


def _evidence(state: SweepState) -> Evidence:
    """Returns the trials whose results come from their values. Seed reruns would count a setting twice."""
    ranking = state.ranking()
    scored = [
        (trial, state.sort_key(trial.score))
        for trial in ranking
        if trial.is_unverified == ranking[0].is_unverified
        # A trial that the sweep's end cut short did not lose to another.
        and (trial is ranking[0] or trial.outcome == "completed" or trial.reason != state.reason)
    ]
    searched = (trial for trial in state.trials.values() if trial.repeat_of is None)
    return scored + [(trial, math.inf) for trial in searched if trial.outcome == "diverged"]


def _changes(state: SweepState, spaces: Space, evidence: Evidence) -> dict[str, Change]:
    changes, results = {}, {}
    for key, space in spaces.items():
        found = _results(key, evidence)
        if reason := _why_kept(key, space, evidence, found):
            changes[key] = Change(space, space, reason)
        else:
            changes[key], results[key] = _change(state, key, space, found), found
    if _is_all_tried(state, {key: change.after for key, change in changes.items()}):
        changes |= _closer_look(state, spaces, results)
    size = grid_size({key: change.after for key, change in changes.items()})
    if state.config["search"]["method"] == "grid" and size > MAX_TRIALS:
        return {
            key: Change(space, space, "A wider grid would be too large.") for key, space in spaces.items()
        }
    return changes


def _change(state: SweepState, key: str, space: Choice | Range, results: list[Result]) -> Change:
    limits = _limits(state, key)
    new, reason = next_space(space, results, limits)
    # If no trial with this key has a score, no value of it is to blame.
    if isinstance(new, Choice) and results and limits.may_drop_values and (unfit := _never_fit(state, key)):
        fitting = [value for value in new.values if identity(value) not in map(identity, unfit)]
        dropped = f"Narrowed: every trial with {short_list(unfit)} collapsed for lack of memory."
        new, reason = replace(new, values=fitting), f"{reason} {dropped}" if new != space else dropped
    return Change(space, new, reason)


def _never_fit(state: SweepState, key: str) -> list[Any]:
    """Returns the values with which several trials have ended, and all of them by collapsing."""
    ends = defaultdict(list)
    for trial in state.trials.values():
        if key in trial.params and trial.is_finished:
            ends[identity(trial.params[key])].append(trial)
    unfit = (
        some for some in ends.values() if len(some) > 1 and {each.outcome for each in some} == {"collapsed"}
    )
    return [escape(some[0].params[key]) for some in unfit]


def _results(key: str, evidence: Evidence) -> list[Result]:
    return [
        Result(escape(trial.params[key]), loss, trial.outcome == "stopped_early")
        for place, (trial, loss) in enumerate(evidence)
        if key in trial.params
        and not (place and trial.outcome == "stopped_early" and _name(key) in _SCHEDULE)
    ]


def _why_kept(key: str, space: Choice | Range, evidence: Evidence, results: list[Result]) -> str | None:
    completed = [trial for trial, _ in evidence if key in trial.params and trial.outcome == "completed"]
    if not _is_tuned(key, space):
        return "It has one value." if count(space) == 1 else "A seed is not tuned."
    if any(trial.is_mutated for trial, _ in evidence):
        return (
            "Population-based training changed the values on the way, so the scores do not follow from them."
        )
    if completed and all(key in trial.unread for trial in completed):
        return "No trial read it, so its values had no effect."
    return None if all(holds(space, each.value) for each in results) else "Its values are secret."


def _is_all_tried(state: SweepState, spaces: Space) -> bool:
    trials = [trial for trial in state.trials.values() if trial.is_finished and trial.repeat_of is None]
    if grid_size(spaces) > len(trials):
        return False
    sampled = ({key: value for key, value in trial.params.items() if key in spaces} for trial in trials)
    tried = {identity(escape(params)) for params in sampled}
    return all(identity(params) in tried for params in grid(spaces))


def _closer_look(state: SweepState, spaces: Space, results: dict[str, list[Result]]) -> dict[str, Change]:
    """Puts new values around the best one of the key that matters most. More would multiply the grid."""
    found = []
    for key, some in results.items():
        space, limits = spaces[key], _limits(state, key)
        if isinstance(space, Choice) and some and lists_numbers(space) and limits.may_drop_values:
            bests = [min(each.loss for each in group) for group in by_value(space, some) if group]
            if max(bests) > min(bests) and (new := around(space, some[0].value, limits)):
                reason = "Narrowed to the best value and new ones beside it, as all settings have been tried."
                found.append((max(bests) - min(bests), {key: Change(space, new, reason)}))
    return max(found, key=lambda each: each[0])[1] if found else {}


def _add_reruns(config: dict[str, Any]) -> str:
    """Asks for more seeds, which is all that is left to learn, and returns the end of a sentence on it."""
    search = config["search"]
    sweeps_seed = any(key == "training.seed" or trainer_name(key) == "seed" for key in config["parameters"])
    is_refused = sweeps_seed or config["scheduler"]["type"] == "pbt"
    if is_refused or search["finalist_seeds"] + MORE_SEEDS > MAX_SEEDS:
        return ", so add a key or a value to learn more"
    if search["finalists"]:
        search["finalist_seeds"] += MORE_SEEDS
    search["finalists"] = search["finalists"] or FINALISTS
    return ", so it reruns the best with more seeds, to tell their order from luck"


def _limits(state: SweepState, key: str) -> Limits:
    entries = state.config["parameters"]
    factors, values = _factors(entries, key), extremes(_space(entries[key]))
    # A key such as warmup_steps is a count from 1 up, and a fraction below.
    is_count = all(type(each) is int for each in values if isinstance(each, float | int) and each > 1)
    is_whole = all(type(each) is int for each in values)

    def accepts(value: float) -> bool:
        if is_whole:
            return all(float(value * times).is_integer() for times in factors.values())
        return not is_count or value <= 1 or float(value).is_integer()

    positive = {name: times for name, times in factors.items() if times > 0}
    lengths = [int(USUAL_MAX_LENGTH / times) for name, times in positive.items() if _LENGTH.search(name)]
    return Limits(
        highest=min(lengths, default=math.inf),
        ceilings=tuple(1 / times for times in positive.values()),
        may_drop_values=not any(key in entry.get("when", {}) for entry in entries.values()),
        accepts=accepts,
    )


def _factors(entries: dict[str, Entry], key: str, times: float = 1) -> dict[str, float]:
    """Returns the key and each one that is linked to it, with what its value is multiplied by there."""
    factors = {key: times}
    for other, entry in entries.items():
        if entry.get("from") == key:
            factors |= _factors(entries, other, times * entry.get("times", 1))
    return factors


def _is_unchecked(state: SweepState, key: str, change: Change) -> bool:
    """Says whether a key has new values, and a meaning that only the user's model or code knows."""
    is_known = key.startswith("training.") and not key.startswith("training.optim_kwargs")
    is_known |= key.startswith("model.lora.") and not is_custom_trainer(state.config["task"])
    return not is_known and not all(holds(change.before, value) for value in extremes(change.after))

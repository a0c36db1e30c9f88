"""Reads what this config's earlier sweeps say of today's space."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.config.dotted_keys import flatten, is_within
from orchestrator.config.fingerprint import values_affecting
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Choice, Params, Space, applies, index_of
from orchestrator.ledger import events
from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.moves import Place, in_paths_of
from orchestrator.ledger.state import SweepState
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.search.samplers.observations import Observation, SweepScores, final_scores
from trials.errors import InputError
from trials.spec import Affects

MAX_SWEEPS_OPENED = 50
# Of a longer sweep, half of these are its best trials, and the others are spread over the ranks.
MAX_TRIALS_KEPT = 60
MIN_TRIALS = 2


def earlier_scores(
    loaded: LoadedConfig, inputs: dict[str, str], scripts_data: str | None = None
) -> dict[str, SweepScores]:
    """Returns the scores of the newest sweeps that compare, by their ids.

    A sweep that repeats an earlier one knows only what that one knew, so that one seed gives one sweep.
    `scripts_data` is the fingerprint that `retrain` takes of data that the config does not name.
    """
    today = Place.today(loaded)
    config, space = today.config, loaded.config.parameters
    starts = dict(_starts(SweepFolder.begun_by(loaded)[:MAX_SWEEPS_OPENED], today))
    for start in starts.values():
        has_same_data = start.evidence.get("scripts_data") == scripts_data
        if has_same_data and _identity(start.config, start.inputs) == _identity(config, inputs):
            return start.evidence.get("earlier", {})
    found: dict[str, SweepScores] = {}
    for folder, start in starts.items():
        if len(found) < config["search"]["earlier_sweeps"] and _subject(start.config) == _subject(config):
            with contextlib.suppress(InputError):  # A ledger that cannot be read only teaches nothing.
                if len(scores := _scores(folder, space, today)) >= MIN_TRIALS:
                    found[folder.id] = scores
    return found


def _starts(
    folders: Sequence[SweepFolder], today: Place
) -> Iterator[tuple[SweepFolder, events.SweepStarted]]:
    for folder in folders:
        with contextlib.suppress(InputError, OSError):
            first = next(in_paths_of(today, read_events(folder.ledger)), None)
            if isinstance(first, events.SweepStarted):
                yield folder, first


def _identity(config: dict[str, Any], inputs: dict[str, str]) -> tuple[Any, ...]:
    values = values_affecting(Affects.RESULTS, config, config["task"])
    return values, inputs | {"git commit": ""}, config["search"].get("earlier_sweeps")


def _subject(config: dict[str, Any]) -> tuple[Any, ...]:
    """Returns what must be equal for one sweep's good settings to be another's."""
    values = flatten(config)
    has_lora = any(
        value is not None and is_within(key.removeprefix("parameters."), "model.lora")
        for key, value in values.items()
    )
    named = ("task", "model.name", "metric.name", "metric.goal", "search.learning_rate_scaling")
    return has_lora, *(values.get(key) for key in named)


def _scores(folder: SweepFolder, space: Space, today: Place) -> SweepScores:
    state, trials = SweepState(), {}
    for event in in_paths_of(today, read_events(folder.ledger)):
        state.apply(event)
        if isinstance(event, events.TrialCreated) and event.repeat_of is None:
            # A key that is swept only today had its fixed value.
            if (params := _in_space(space, flatten(event.settings) | event.params)) is not None:
                trials[event.trial] = Observation(params)
        elif isinstance(event, events.TrialMutated):
            trials.pop(event.trial, None)
        elif isinstance(event, events.TrialEvent) and event.trial in trials:
            trials[event.trial].update(state.trials[event.trial], event, state.goal)
    # A failure may have come from the code or the cluster of that day.
    scores = final_scores([each for each in trials.values() if each.outcome != "failed"])
    if len({score for _, score in scores}) < MIN_TRIALS:
        return []
    scores.sort(key=lambda pair: math.inf if pair[1] is None else -pair[1])
    half = MAX_TRIALS_KEPT // 2
    kept = scores[:half] + scores[half :: max(1, math.ceil(len(scores) / half) - 1)]
    return [(trial.params, score) for trial, score in kept]


def _in_space(space: Space, values: Params) -> Params | None:
    """Picks today's keys. A number outside their bounds still teaches, but no other unlisted value does."""
    params: Params = {}
    for key, each in space.items():
        if key in values and applies(each, params):
            listed = each.values if isinstance(each, Choice) else []
            is_number = all(type(value) in (int, float) for value in (values[key], *listed))
            if not is_number and index_of(values[key], listed) is None:
                return None
            params[key] = values[key]
    return params or None

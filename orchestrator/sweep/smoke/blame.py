"""Finds the keys and the swept values that are to blame for the settings that fail."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.config.uris import redact_text
from orchestrator.report.formatting import param_value
from orchestrator.sweep.smoke.settings import Changes
from trials.records import Ended

MAX_KEYS_BLAMED = 3


@dataclass
class Finding:
    params: Params
    here: Ended  # on the head node
    ended: Ended  # on a worker, if one was needed

    @property
    def has_trained(self) -> bool:
        return self.ended.outcome in ("completed", "diverged")

    @property
    def fails(self) -> bool:
        """Says whether it has an error. A completed one can have it on the test split."""
        return self.ended.outcome == "failed" or (
            self.ended.outcome == "completed" and bool(self.ended.cause)
        )

    @property
    def runs(self) -> bool:
        return self.has_trained and not self.fails


def failure_messages(
    loaded: LoadedConfig, findings: Sequence[Finding], change_that_runs: Callable[[Finding], Changes]
) -> Iterator[str]:
    """Yields a message for each set of values that is to blame, or where no setting runs, for each cause."""
    failing, running = [each for each in findings if each.fails], [each for each in findings if each.runs]
    while failing:
        first = failing[0]
        alike = failing if running else [each for each in failing if each.ended.cause == first.ended.cause]
        unlike = running or [each for each in findings if each not in alike]
        values = blamed_values(
            first.params, [each.params for each in alike], [each.params for each in unlike]
        )
        failing = [each for each in failing if not (each in alike and _has(each.params, values))]
        cause = loaded.redact(str(first.ended.reason))
        key, _, problem = cause.partition(": ")
        if _is_a_key(loaded, key):
            cause = problem
        elif not running and (change := change_that_runs(first)):
            key, value = next(iter(change.items()))
            cause = f"{cause.rstrip('.')}. It runs {f'at {value}' if value else 'without this key'}"
        else:
            key = next(iter(values), "task")
        listed = " and ".join(f"{name}={redact_text(param_value(value))}" for name, value in values.items())
        yield str(loaded.error(key, f"with {listed}, {cause}" if listed else cause))


def blamed_values(failing: Params, alike: Sequence[Params], unlike: Sequence[Params]) -> Params:
    """Returns the fewest values that none of `unlike` has together, and that most of `alike` share."""
    for size in range(MAX_KEYS_BLAMED + 1):
        parts = ({key: failing[key] for key in keys} for keys in itertools.combinations(failing, size))
        if unseen := [part for part in parts if not any(_has(each, part) for each in unlike)]:
            return max(unseen, key=lambda part: sum(_has(each, part) for each in alike))
    return failing


def _has(params: Params, part: Params) -> bool:
    # Unlike `==`, repr tells true from 1.
    return all(key in params and repr(params[key]) == repr(value) for key, value in part.items())


def _is_a_key(loaded: LoadedConfig, text: str) -> bool:
    try:
        loaded.catalog.find(text)
    except ValueError:
        return False
    return " " not in text

"""Samples with any Optuna sampler that the config names by its import path."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.trial import TrialState

from orchestrator.config.schema.search_space import Params, Space, holds
from orchestrator.search.samplers.observations import Observation
from orchestrator.search.samplers.study import StudySampler
from trials.errors import InputError, SettingError
from trials.importing import import_object

# In these arguments, CmaEsSampler, GridSampler and PartialFixedSampler take values of the swept keys.
TAKE_VALUES = ("x0", "search_space", "fixed_params")


class ImportedSampler(StudySampler):
    # Such a sampler keeps state in itself and in the trials that it was asked for, as CMA-ES does.
    is_replayed = True

    def __init__(self, space: Space, seed: int, path: str, kwargs: dict[str, Any], code_folder: str) -> None:
        super().__init__(space, seed)
        self._path = path
        self._asked: tuple[optuna.Trial, Params] | None = None
        self._has_stopped = False
        with self._blaming("search.method"):
            make = import_object(path, code_folder)
            takes = inspect.signature(make).parameters.values()
            is_seeded = any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in takes)
        with self._blaming("search.method_kwargs" if kwargs else "search.method"):
            encoded = {name: self._encoded(name, kwargs[name]) for name in TAKE_VALUES if name in kwargs}
            self.study.sampler = make(**({"seed": seed} if is_seeded else {}) | kwargs | encoded)
        if not isinstance(self.study.sampler, optuna.samplers.BaseSampler):
            raise SettingError("search.method", f"{path} must subclass optuna.samplers.BaseSampler")
        # Exhaustive samplers call this at their end, and it raises outside `Study.optimize`.
        vars(self.study)["stop"] = lambda: setattr(self, "_has_stopped", True)

    def sample(self, trials: Sequence[Observation], seed: int, retry: int) -> Params | None:
        with self._blaming("search.method"):
            self._drop_unused_sample()
            if self._has_stopped:
                return None
            asked = self.study.ask()
            self._asked = asked, self.distributions.sample(asked)
        return self._asked[1]

    def on_trial_added(self, trial: Observation) -> None:
        if self._asked and self._asked[1] == trial.params:
            self.running[trial], self._asked = self._asked[0], None
            return
        with self._blaming("search.method"):
            self._drop_unused_sample()
            super().on_trial_added(trial)

    def on_trial_finished(self, trial: Observation) -> None:
        with self._blaming("search.method"):
            super().on_trial_finished(trial)

    def _encoded(self, name: str, values: dict[str, Any]) -> dict[str, Any]:
        """Returns the values as the sampler sees them: a listed or stepped one is a position."""

        def one(key: str, value: Any) -> Any:
            if key not in self.space or not holds(self.space[key], value):
                raise InputError(f"{name} gives {key} the value {value!r}, which `parameters` does not allow")
            return self.distributions.encode({key: value})[key]

        return {
            key: [one(key, each) for each in value] if name == "search_space" else one(key, value)
            for key, value in values.items()
        }

    def _drop_unused_sample(self) -> None:
        if self._asked:
            self.study.tell(self._asked[0], state=TrialState.FAIL)
        self._asked = None

    @contextmanager
    def _blaming(self, key: str) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                yield
        except InputError as error:
            raise SettingError(key, str(error)) from None
        except Exception as error:
            raise SettingError(key, f"{self._path} raised {type(error).__name__}: {error}") from error

"""Samples with any Optuna sampler that the config names by its import path."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.trial import TrialState

from orchestrator.config.schema.search_space import Params, Space
from orchestrator.search.samplers.observations import Observation
from orchestrator.search.samplers.study import StudySampler
from trials.errors import InputError, SettingError
from trials.importing import import_object


class ImportedSampler(StudySampler):
    # Such a sampler keeps state in itself and in the trials that it was asked for, as CMA-ES does.
    is_replayed = True

    def __init__(self, space: Space, seed: int, path: str, kwargs: dict[str, Any], code_folder: str) -> None:
        super().__init__(space, seed)
        self._path = path
        self._asked: tuple[optuna.Trial, Params] | None = None
        with self._blaming("search.method"):
            make = import_object(path, code_folder)
            seeded = {"seed": seed} if "seed" in inspect.signature(make).parameters else {}
        with self._blaming("search.method_kwargs" if kwargs else "search.method"):
            self.study.sampler = make(**seeded | kwargs)
        if not isinstance(self.study.sampler, optuna.samplers.BaseSampler):
            raise SettingError("search.method", f"{path} must subclass optuna.samplers.BaseSampler")
        # Exhaustive samplers call this at their end, and it raises outside `Study.optimize`.
        vars(self.study)["stop"] = lambda: None

    def sample(self, trials: Sequence[Observation], seed: int, retry: int) -> Params:
        with self._blaming("search.method"):
            self._drop_unused_sample()
            asked = self.study.ask()
            self._asked = asked, self.distributions.sample(asked)
        return self._asked[1]

    def on_trial_added(self, trial: Observation) -> None:
        if self._asked and self.distributions.encode(self._asked[1]) == self.distributions.encode(
            trial.params
        ):
            self.running[trial], self._asked = self._asked[0], None
            return
        with self._blaming("search.method"):
            self._drop_unused_sample()
            super().on_trial_added(trial)

    def on_trial_finished(self, trial: Observation) -> None:
        with self._blaming("search.method"):
            super().on_trial_finished(trial)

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

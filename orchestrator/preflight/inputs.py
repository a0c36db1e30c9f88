"""Checks a sweep's data, model and settings before any trial starts."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.config.dotted_keys import flatten, is_within
from orchestrator.config.fingerprint import digest
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import corners
from orchestrator.preflight.checks import (
    check_arguments,
    check_code,
    check_model,
    file_fingerprint,
    idle_settings,
)
from trials.data.loading import load_splits
from trials.errors import SettingError
from trials.spec import Splits
from trials.tasks import find_task

MAX_VALUES_CHECKED = 50  # of one key. A bad value past these fails only its own trials


class Inputs:
    """Each distinct data source is read once, into a folder of its own under `directory`."""

    def __init__(self, loaded: LoadedConfig, directory: Path) -> None:
        self._loaded = loaded
        self._directory = directory
        self._splits: dict[str, Splits] = {}
        self._models: dict[str, str] = {}
        self.warnings = list(loaded.warnings)

    def check(self) -> dict[str, str]:
        """Raises InputError for what would fail trials. Gives the inputs' fingerprints."""
        loaded = self._loaded
        data = [splits.fingerprint for params in self._corners() if (splits := self.splits(params))]
        own_files: dict[str, str] = {}
        for params in self._corners():
            settings = loaded.settings(params)
            check_code(loaded, settings)
            if data:
                check_arguments(loaded, settings)
                key = digest([settings["model"], settings["data.max_length"]])
                self._models[key] = self._models.get(key) or check_model(loaded, settings)
                self.warnings += [
                    each for each in idle_settings(loaded, settings) if each not in self.warnings
                ]
            else:
                named = (
                    str(each) for key, each in flatten(dict(settings)).items() if is_within(key, "data.files")
                )
                own_files |= {name: file_fingerprint(name) for name in named if name not in own_files}
        found = {"data": data, "base model": self._models.values(), "data files": own_files.values()}
        return {name: " ".join(dict.fromkeys(prints)) for name, prints in found.items() if prints}

    def splits(self, params: dict[str, Any]) -> Splits | None:
        source = self._loaded.data_source(params)
        if source is None:
            return None
        key = digest(asdict(source))
        if key not in self._splits:
            roles = find_task(self._loaded.config.task).roles
            try:
                self._splits[key] = load_splits(source, roles, self._directory / f"data-{key}")
            except SettingError as error:
                raise self._loaded.error(error.key, error.problem) from None
            self.warnings += [each for each in self._splits[key].warnings if each not in self.warnings]
        return self._splits[key]

    def all_splits(self) -> list[Splits]:
        return list(self._splits.values())

    def _corners(self) -> Iterator[dict[str, Any]]:
        return corners(self._loaded.config.parameters, MAX_VALUES_CHECKED)

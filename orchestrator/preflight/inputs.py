"""Checks a sweep's data, model and settings before any trial starts."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.config.dotted_keys import flatten, is_within
from orchestrator.config.fingerprint import digest
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import corners
from orchestrator.preflight import checks
from trials.data.loading import load_splits
from trials.spec import Splits
from trials.tasks import find_task

MAX_VALUES_CHECKED = 50  # This counts the values of one key. A bad value past them fails only its own trials.


class Inputs:
    """Reads each distinct data source once, into a folder of its own under `directory`."""

    def __init__(self, loaded: LoadedConfig, directory: Path) -> None:
        self._loaded = loaded
        self._directory = directory
        self._splits: dict[str, Splits] = {}

    def check(self, warn: Callable[[str], None] = lambda warning: None) -> dict[str, str]:
        """Returns the inputs' fingerprints. Raises SettingError for what would fail trials."""
        loaded, task, swept = self._loaded, self._loaded.config.task, self._loaded.config.parameters
        samples = list(corners(swept, MAX_VALUES_CHECKED))
        data = [splits.fingerprint for params in samples if (splits := self.splits(params))]
        warnings = loaded.warnings + [warning for splits in self.all_splits() for warning in splits.warnings]
        models: dict[str, str] = {}
        files: dict[str, str] = {}
        for settings in map(loaded.settings, samples):
            checks.check_code(task, settings, str(loaded.path.parent))
            if data:
                checks.check_arguments(settings["training"])
                key = digest([settings["model"], settings["data.max_length"]])
                models[key] = models.get(key) or checks.check_model(task, settings)
                idle = checks.idle_settings(task, settings["training"], swept)
                warnings += [str(loaded.error(key, warning)) for key, warning in idle.items()]
            else:
                names = (
                    str(each) for key, each in flatten(dict(settings)).items() if is_within(key, "data.files")
                )
                files |= {name: checks.file_fingerprint(name) for name in names if name not in files}
        for warning in dict.fromkeys(warnings):
            warn(warning)
        found = {"data": data, "base model": models.values(), "data files": files.values()}
        return {name: " ".join(dict.fromkeys(prints)) for name, prints in found.items() if prints}

    def splits(self, params: dict[str, Any]) -> Splits | None:
        source = self._loaded.data_source(params)
        if source is None:
            return None
        key = digest(asdict(source))
        if key not in self._splits:
            roles = find_task(self._loaded.config.task).roles
            self._splits[key] = load_splits(source, roles, self._directory / f"data-{key}")
        return self._splits[key]

    def all_splits(self) -> list[Splits]:
        return list(self._splits.values())

"""Checks a sweep's data, model, code and settings before any trial starts, and freezes them."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

from orchestrator.config.dotted_keys import flatten, is_within
from orchestrator.config.fingerprint import digest
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.parsing.yaml_tree import read_text
from orchestrator.config.paths import absolute_path
from orchestrator.config.schema.search_space import MAX_TRIALS, corners, extremes
from orchestrator.config.uris import database_file
from orchestrator.preflight import checks, script_inputs
from orchestrator.preflight.name_clashes import refuse_name_clashes
from orchestrator.preflight.snapshot import Snapshot
from orchestrator.preflight.sources import Sources
from orchestrator.preflight.user_code import git_commit, import_roots, script_import_roots
from trials.errors import InputError, SettingError
from trials.spec import DataSource, Settings, Splits
from trials.tasks import find_task

MAX_VALUES_CHECKED = 50  # This counts the values of one key. A bad value past them fails only its own trials.
FINGERPRINT_FORMAT = 2  # Format 1 left out subfolders, and the values that were not checked.
CODE, GIT_COMMIT, BASE_MODEL, DATA_FILES = "code", "git commit", "base model", "data files"
SCRIPTS_DATA = "script's data"
_COMMIT = re.compile(r"\b[0-9a-f]{40}\b")


class Inputs:
    """Keeps the rows and the snapshot of a sweep under `directory`."""

    def __init__(self, loaded: LoadedConfig, directory: Path) -> None:
        self._loaded = loaded
        self.samples = list(corners(loaded.config.parameters, MAX_VALUES_CHECKED))
        roles = () if loaded.catalog.custom_trainer else find_task(loaded.config.task).roles
        self._sources = Sources(roles, directory)
        outputs, self._script_inputs = _outputs(loaded), []
        if loaded.catalog.script:
            folder, space = loaded.path.parent, loaded.config.parameters
            scripts = [loaded.settings(params)["script"] for params in corners(space, MAX_TRIALS)]
            holders = [*outputs, absolute_path(loaded.config.task, folder).parent]
            self._script_inputs = script_inputs.input_paths(scripts, folder, holders)
            outputs += script_inputs.output_folders(scripts, folder)
        if loaded.path.is_file() and loaded.secrets.mask(text := read_text(loaded.path, [])) != text:
            outputs += [loaded.path]  # It has a secret written out, which the snapshot must not copy.
        self.snapshot = Snapshot(directory / "snapshot", outputs)
        self._commits: dict[tuple[str, str | None], str] = {}  # by a Hub model's name and revision
        self._fixed: dict[str, str] = {}
        self._others: dict[str, list[str]] = {}  # the task's own inputs, as paths or fingerprints
        self.scripts_data: str | None = None  # `retrain` hashes all that a custom Trainer is given.
        self.warnings: list[str] = []
        self.example: checks.Example = []

    def check(
        self, warn: Callable[[str], None] = lambda warning: None, base_model: str = ""
    ) -> dict[str, str]:
        """Returns the inputs' fingerprints. Raises SettingError for what would fail trials.

        `base_model` is the fingerprint of a sweep that is resumed, whose Hub commits then stay.
        """
        loaded, task, swept = self._loaded, self._loaded.config.task, self._loaded.swept
        refuse_name_clashes(loaded)
        data = [splits.fingerprint for params in self.samples if (splits := self.splits(params))]
        source_keys = [f"data.{each.name}" for each in fields(DataSource)]
        self._sources.freeze(any(is_within(key, outer) for key in swept for outer in source_keys))
        warnings = loaded.warnings + [warning for splits in self.all_splits() for warning in splits.warnings]
        samples = list(map(loaded.settings, self.samples))
        self._add_code(samples)
        if data:
            find_task(task).check_objective(loaded.config.metric.name, swept)
            self._fixed["data"] = " ".join(dict.fromkeys(data))
            for settings in samples:
                checks.check_arguments(settings["training"])
                checks.check_task(task, settings)
                idle = checks.idle_settings(task, settings["training"], swept)
                warnings += [str(loaded.error(key, warning)) for key, warning in idle.items()]
            for params, settings in zip(self.samples, samples, strict=True):
                if splits := self.splits(params):
                    find_task(task).check_labels(splits.labels, settings)
            self._check_models(samples, _COMMIT.findall(base_model))
            warnings += self._check_rows() if find_task(task).is_tokenized_ahead else []
        try:
            self._take_snapshot()
        except OSError as error:
            raise InputError(
                f"{loaded.path}: cannot take a snapshot of the sweep's inputs: {error}"
            ) from None
        self.warnings = list(dict.fromkeys(warnings))
        for warning in self.warnings:
            warn(warning)
        return self.fingerprints()

    def fingerprints(self, format: int = FINGERPRINT_FORMAT) -> dict[str, str]:
        named = self._hashed(self._named(format), format)
        return {name: each for name, each in (self._fixed | named).items() if each}

    def fingerprints_of(self, params: dict[str, Any]) -> dict[str, str]:
        """Returns those of one trial's own inputs, which stay when the space gains another model or file."""
        loaded, settings = self._loaded, self._loaded.settings(params)
        paths = (
            script_inputs.input_paths([settings["script"]], loaded.path.parent, [])
            if self._script_inputs
            else []
        )
        found = self._hashed(
            self._named_by([settings], [each for each in paths if each in self._script_inputs])
        )
        if not loaded.catalog.custom_trainer:
            # A model or rows that were not checked are like no others.
            unknown = f"unknown at {self.snapshot.manifest.taken_at}"
            found |= {BASE_MODEL: found[BASE_MODEL] or unknown, "data": unknown}
            with suppress(InputError):  # The trial reports it.
                others = find_task(loaded.config.task).other_inputs(settings)
                found |= self._hashed({name: [text] for name, text in others.items()})
                found |= {"data": splits.fingerprint} if (splits := self.splits(params)) else {}
        found[CODE] = self._fixed.get(CODE, "")
        return found | ({SCRIPTS_DATA: self.scripts_data} if self.scripts_data else {})

    def changed_since(self, fingerprints: dict[str, str], format: int) -> list[str]:
        """Returns the local inputs whose content is in none of the fingerprints of an earlier start."""
        return [
            text
            for name, texts in self._named(format).items()
            for text in texts
            if name in fingerprints and text in self.snapshot.manifest.inputs
            if self.snapshot.fingerprint(text, format == 1) not in fingerprints[name].split()
        ]

    def commit_of(self, settings: Settings) -> str | None:
        """Returns the commit that a built-in task's Hub model had when the sweep began."""
        return self._commits.get(_hub_model(settings)) if self._commits else None

    def splits(self, params: dict[str, Any]) -> Splits | None:
        source = self._loaded.data_source(params)
        return None if source is None else self._sources.splits(source)

    def all_splits(self) -> list[Splits]:
        return self._sources.all_splits()

    def _add_code(self, samples: Sequence[Settings]) -> None:
        """Adds the code that trials run: a custom Trainer's or an optimizer's, with the modules around it."""
        loaded, folder, before = self._loaded, self._loaded.path.parent, set(sys.modules)
        for settings in samples:
            checks.check_code(loaded.config.task, settings, str(folder))
        references = [each.get("training.optim") or "" for each in samples]
        references += [] if loaded.catalog.script else [loaded.config.task]
        named = [each.rpartition(":" if ":" in each else ".")[0] for each in references]
        if loaded.catalog.custom_trainer or import_roots(named):
            self.snapshot.add_code(folder, only_python=not loaded.catalog.custom_trainer)
            imported = [name for name in list(sys.modules) if name.partition(".")[0] not in before]
            for root in import_roots([*named, *imported]):
                if not root.is_relative_to(folder):
                    self.snapshot.add_code(root, only_python=True)
        if loaded.catalog.script:
            script = absolute_path(loaded.config.task, folder)
            for root in script_import_roots(script):
                if root != folder:
                    is_scripts_own = root in (script.parent, script.resolve().parent)
                    self.snapshot.add_code(root, only_python=not is_scripts_own)
            self.snapshot.add_script(script)

    def _check_models(self, samples: Sequence[Settings], earlier: list[str]) -> None:
        task, checked = self._loaded.config.task, set()
        on_hub = list(
            dict.fromkeys(_hub_model(each) for each in samples if not _is_local(each["model.name"]))
        )
        for settings in samples:
            key = digest(
                [settings["model"], settings["data.max_length"], settings.get("data.max_target_length")]
            )
            if key in checked:
                continue
            checked.add(key)
            for name, text in find_task(task).other_inputs(settings).items():
                self._others.setdefault(name, []).append(text)
            if (model := _hub_model(settings)) not in on_hub:
                checks.check_model(task, settings)
                continue
            # The fingerprint lists the commits in this order, but only once where two models share one.
            for commit in [earlier[on_hub.index(model)]] if len(earlier) == len(on_hub) else earlier:
                if model not in self._commits:
                    with suppress(SettingError):
                        self._commits[model] = checks.check_model(task, at_commit(settings, commit))
            self._commits[model] = checks.check_model(task, at_commit(settings, self._commits.get(model)))

    def _check_rows(self) -> list[str]:
        config, checked = self._loaded.config, set()
        warnings: list[str] = []
        for params in self.samples:
            settings, splits = self._loaded.settings(params), self.splits(params)
            key = digest([settings["model"], settings["data"]])
            if splits is not None and key not in checked:
                checked.add(key)
                pinned = at_commit(settings, self.commit_of(settings))
                found, example = checks.check_rows(config.task, config.metric.name, pinned, splits)
                warnings, self.example = warnings + found, self.example or example
        return warnings

    def _named(self, format: int = FINGERPRINT_FORMAT) -> dict[str, list[str]]:
        """Returns the base models, as paths or commits, a custom Trainer's files and the task's inputs."""
        swept = self._loaded.swept
        counts = [len(extremes(swept[key])) for key in swept if key.startswith(("model.name", "data.files"))]
        max_values = max([MAX_VALUES_CHECKED, *(counts if format > 1 else [])])
        samples = map(self._loaded.settings, corners(self._loaded.config.parameters, max_values))
        return self._named_by(samples, self._script_inputs) | self._others

    def _named_by(self, samples: Iterable[Settings], script_paths: list[str]) -> dict[str, list[str]]:
        models: list[str] = []
        files: list[str] = []
        for settings in samples:
            name = settings.get("model.name")
            if model := name if _is_local(name) else self.commit_of(settings):
                models.append(model)
            for key, value in flatten(dict(settings)).items():
                if self._loaded.catalog.custom_trainer and is_within(key, "data.files"):
                    files += map(str, value if isinstance(value, list) else [value])
        for path in script_paths:
            (models if Path(path, "config.json").is_file() else files).append(path)
        return {BASE_MODEL: list(dict.fromkeys(models)), DATA_FILES: list(dict.fromkeys(files))}

    def _hashed(self, named: dict[str, list[str]], format: int = FINGERPRINT_FORMAT) -> dict[str, str]:
        def fingerprint(text: str) -> str:
            is_local = text in self.snapshot.manifest.inputs
            return self.snapshot.fingerprint(text, top_level_only=format == 1) if is_local else text

        return {name: " ".join(dict.fromkeys(map(fingerprint, each))) for name, each in named.items()}

    def _take_snapshot(self) -> None:
        snapshot = self.snapshot
        for text in filter(_is_local, chain(*self._named().values())):
            snapshot.add_input(text)
        snapshot.take()
        if snapshot.manifest.import_roots:
            self._fixed[CODE] = snapshot.code_hash()
            commits = (git_commit(Path(root), snapshot.modules()) for root in snapshot.manifest.import_roots)
            self._fixed[GIT_COMMIT] = next(filter(None, commits), "")


def at_commit(settings: Settings, commit: str | None) -> Settings:
    return Settings({**settings, "model": settings["model"] | {"revision": commit}}) if commit else settings


def _hub_model(settings: Settings) -> tuple[str, str | None]:
    return settings["model.name"], settings.get("model.revision")


def _is_local(name: Any) -> bool:
    return isinstance(name, str) and Path(name).is_absolute()


def _outputs(loaded: LoadedConfig) -> list[Path]:
    """Returns what the sweep itself writes, which may lie among its inputs."""
    config = loaded.config
    places = [config.output_dir, Path(config.storage or config.output_dir)]
    database = database_file(config.mlflow.tracking_uri)
    databases = [Path(f"{database}{end}") for end in ("", "-journal", "-wal", "-shm")] if database else []
    return [*places, *(each / config.name for each in places), *databases]

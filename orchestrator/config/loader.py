"""Loads a config file, and gives each trial its settings."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from orchestrator.config.as_written import Written, written_forms
from orchestrator.config.dotted_keys import enclosing_keys, find
from orchestrator.config.parsing.env_vars import escape, substitute
from orchestrator.config.parsing.errors import ConfigErrors, SourceMap, UnreadableError
from orchestrator.config.parsing.scalars import Scalar, shown
from orchestrator.config.parsing.yaml_tree import parse, read_text
from orchestrator.config.schema.catalog import Catalog
from orchestrator.config.schema.links import Links, with_linked_values, with_stand_ins
from orchestrator.config.schema.plain_data import as_plain_data
from orchestrator.config.schema.search_space import Params, Space
from orchestrator.config.schema.sections import RetrainConfig, SweepConfig
from orchestrator.config.schema.settings_tree import fixed_settings, settings_tree
from orchestrator.config.secrets import written_secrets
from orchestrator.config.swept_secrets import SweptSecrets, mask_swept, unmasked_params
from orchestrator.config.validation.builder import assemble, make_checker
from orchestrator.config.validation.overrides import Overridden, apply_overrides
from orchestrator.config.validation.script import keep_items_as_written
from trials.errors import InputError
from trials.masking import known
from trials.masking.known import Secrets
from trials.masking.settings import masked
from trials.snapshot import in_users_terms
from trials.spec import DataSource, HubSource, MemorySpec, Settings
from trials.units import parse_bytes

_LOCATION_KEYS = ("name", "output_dir", "mlflow", "retrain")
_WANDB_KEYS = {"program", "command", "method", "early_terminate", "run_cap"}
_SCALING_POWERS = {"none": 0, "linear": 1, "sqrt": 0.5}


@dataclass(frozen=True)
class PythonConfig:
    """Holds a config that Python code has given. A dict comes as `text`, and its `path` names no file."""

    path: Path
    text: str | None = None


ConfigSource = Path | PythonConfig


@dataclass(frozen=True)
class LoadedConfig:
    path: Path
    config: SweepConfig
    warnings: list[str]
    catalog: Catalog = field(repr=False)
    links: Links  # `config.parameters` lacks these, as it holds only what is sampled.
    is_auto: bool  # The parameters began as the task's usual space.
    overrides: tuple[str, ...] = field(repr=False)
    secrets: Secrets = field(repr=False, compare=False)  # those of the environment too
    _swept_secrets: SweptSecrets = field(repr=False)
    sets_name: bool  # If not, the name is its file's, which another config may have too.
    _names_scheduler: bool = field(repr=False)
    _source_map: SourceMap = field(repr=False)
    _custom_values: dict[str, Any] = field(repr=False)  # from --set, with no place in the config
    _written: dict[str, Any] | None = field(
        repr=False
    )  # the file's tree, with its variables. A dict has none.

    @property
    def swept(self) -> Space:
        """Returns every key that `parameters` sets. A linked one lists the values that were checked."""
        return with_stand_ins(self.config.parameters, self.links)

    def with_earlier_default(self) -> "LoadedConfig":
        """Returns the config with `asha` where it leaves the scheduler open, as the first release had it."""
        scheduler = self.config.scheduler
        if scheduler.type != "forecast" or self._names_scheduler:
            return self
        update = {"scheduler": scheduler.model_copy(update={"type": "asha"})}
        return replace(self, config=self.config.model_copy(update=update))

    def error(self, key: str, message: str) -> InputError:
        """Returns an error that points at the place where `key` got its value."""
        swept = [f"parameters.{outer}" for outer in enclosing_keys(key) if outer in self.swept]
        return InputError(self._source_map.describe(key, message, written_at=swept[0] if swept else key))

    def redact(self, text: str) -> str:
        """Masks the secrets of the config and the environment in a message.

        A script's private paths, which are gone when the user reads it, become the user's own.
        """
        return self.secrets.mask(in_users_terms(text) if self.catalog.script else text)

    def with_links(self, params: Mapping[str, Any]) -> Params:
        """Returns the params and the linked keys' values, which are worked out anew."""
        return with_linked_values(self.links, params, self._tree({})) if self.links else dict(params)

    def settings(self, params: Mapping[str, Any]) -> Settings:
        """Returns one trial's `model`, `data` and `training`, and its `script` or any custom keys.

        A linked key that `params` has keeps that value, as `retrain` scores a champion at its own length.
        """
        tree = self._tree({**self.with_links(params), **params})
        search, training = self.config.search, tree["training"]
        if power := _SCALING_POWERS[search.learning_rate_scaling]:
            training["learning_rate"] *= (training["batch_size"] / search.reference_batch_size) ** power
        return Settings(tree)

    def data_source(self, params: Mapping[str, Any]) -> DataSource | None:
        """Returns where one trial's rows come from, or None for a custom Trainer, which brings its data."""
        if self.catalog.custom_trainer:
            return None
        data = dict(self.settings(params)["data"])
        data["files"] = {split: path for split, path in (data["files"] or {}).items() if path}
        data["hub"] = HubSource(**data["hub"]) if data["hub"] else None
        names = [each.name for each in fields(DataSource) if each.name in data]
        return DataSource(str(self.path.parent), **{name: data[name] for name in names})

    def memory(self) -> MemorySpec:
        memory = self.config.memory
        limit_bytes = parse_bytes(memory.limit) if memory.limit else None
        return MemorySpec(
            memory.min_batch_size, limit_bytes, memory.on_oom, memory.allow_inexact, memory.rescue
        )

    def resolved(self) -> dict[str, Any]:
        """Returns plain data that loads as the same sweep, but for its secrets, which are masked."""
        tree = as_plain_data(self.config) | fixed_settings(self.config, self.catalog)
        pinned = masked(self._custom_values, self.secrets)
        tree["parameters"] |= {key: {"values": [value]} for key, value in pinned.items()}
        tree["parameters"] |= as_plain_data(self.links)
        names = [name for name in SweepConfig.model_fields if name != "script" or self.catalog.script]
        return escape(masked({name: tree[name] for name in names}, self.secrets))

    def written_forms(self) -> Written:
        """Returns the variables and the relative paths that `resolved` has replaced."""
        return written_forms(self._written, self.resolved()) if self._written else {}

    def _tree(self, params: Mapping[str, Any]) -> dict[str, Any]:
        values = self._custom_values | unmasked_params(params, self._swept_secrets)
        return settings_tree(self.config, self.catalog, values)


def load_config(
    source: ConfigSource, overrides: Sequence[str] = (), locations_only: bool = False
) -> LoadedConfig:
    """Reads and checks a config. Raises InputError, with one line for each error.

    `locations_only` reads just where the results are kept. That is quick, and needs neither the data nor
    the variables that name it. From here on, this process masks the config's secrets in what it writes.
    """
    path = source.path if isinstance(source, PythonConfig) else source
    tree, errors = _read_tree(source)
    overridden = apply_overrides(tree, overrides, errors)
    # The file itself may be a link, as a mounted Kubernetes ConfigMap's is: paths start beside the link.
    folder = path.parent.resolve()
    known.use(secrets := written_secrets(tree | overridden.custom_values, folder, errors))
    if locations_only:
        overridden = Overridden({}, set(), is_auto=False)
        tree = {key: tree[key] for key in _LOCATION_KEYS if key in tree}
        tree |= {"task": Scalar("any:task"), "parameters": {}}
        if isinstance(retrain := tree.get("retrain"), dict):
            for rule in set(retrain) & set(RetrainConfig.model_fields) - {"model", "alias"}:
                del retrain[rule]
    keep_items_as_written(tree)
    is_dict = isinstance(source, PythonConfig) and source.text is not None
    written, tree = tree, substitute(tree, "", errors)
    pinned = {key: substitute(node, key, errors) for key, node in overridden.custom_values.items()}
    checker = make_checker(tree, folder, errors)
    found = assemble(tree, replace(overridden, custom_values=pinned), path.stem, checker)
    errors.raise_any()
    config, swept_secrets = mask_swept(found.config, secrets)
    return LoadedConfig(
        folder / path.name,
        config,
        errors.warnings,
        checker.catalog,
        found.links,
        overridden.is_auto,
        tuple(overrides),
        secrets,
        swept_secrets,
        tree.get("name") is not None,
        any(isinstance(find(tree, key), Scalar) for key in ("scheduler", "scheduler.type")),
        errors.source_map,
        found.custom_values,
        None if is_dict else written,
    )


def peek(source: ConfigSource, overrides: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """Returns the unchecked text of those keys that are set, without the imports that checking takes."""
    tree, errors = _read_tree(source)
    apply_overrides(tree, overrides, errors)
    nodes = {key: node for key in keys if isinstance(node := find(tree, key), Scalar) and not node.is_null}
    return {key: substitute(node, key, errors).text for key, node in nodes.items()}


def _read_tree(source: ConfigSource) -> tuple[dict[str, Any], ConfigErrors]:
    path, text = (source.path, source.text) if isinstance(source, PythonConfig) else (source, None)
    warnings: list[str] = []
    try:
        tree, lines = parse(text or read_text(path, warnings))
    except UnreadableError as error:
        place = f"{path}:{error.line}" if error.line and not text else path
        raise InputError(f"{place}: {error}") from None
    if not isinstance(tree, dict):
        found = "is empty" if isinstance(tree, Scalar) and tree.is_null else f"holds {shown(tree)}"
        expected = "a config is a mapping with task, model, data and parameters"
        raise InputError(f"{path}: the file {found}, but {expected}")
    if tree.keys() & _WANDB_KEYS and not tree.keys() & {"task", "model", "data", "script"}:
        fix = f"python -m orchestrator convert {shlex.quote(str(path))} > converted.yaml"
        raise InputError(f"{path}: this is a W&B sweep file. Make a config of it with `{fix}`")
    label = "overrides:" if isinstance(source, PythonConfig) else "--set"
    return tree, ConfigErrors(SourceMap(str(path), lines, not text, label), warnings)

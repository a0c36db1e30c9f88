"""Loads a config file, and gives each trial its settings."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.config.dotted_keys import enclosing_keys, find, put
from orchestrator.config.parsing.env_vars import escape, substitute
from orchestrator.config.parsing.errors import ConfigErrors, SourceMap, UnreadableError
from orchestrator.config.parsing.scalars import Scalar, shown
from orchestrator.config.parsing.text_file import read_text
from orchestrator.config.parsing.yaml_tree import key_lines, parse
from orchestrator.config.schema.catalog import Catalog
from orchestrator.config.schema.sections import (
    SWEEPABLE_SECTIONS,
    RetrainConfig,
    SweepConfig,
    as_plain_data,
)
from orchestrator.config.uris import redact_uri, without_secrets
from orchestrator.config.validation.builder import assemble, make_checker
from orchestrator.config.validation.overrides import apply_overrides
from orchestrator.config.validation.parameters import swept_setting
from orchestrator.config.validation.type_checker import Checker
from trials.errors import InputError
from trials.spec import DataSource, HubSource, MemorySpec, Settings
from trials.tasks import is_custom_trainer
from trials.units import parse_bytes

_PLACES = ("name", "output_dir", "mlflow", "retrain")
_SCALING_POWERS = {"none": 0, "linear": 1, "sqrt": 0.5}


@dataclass(frozen=True)
class LoadedConfig:
    path: Path
    config: SweepConfig
    warnings: list[str]
    catalog: Catalog = field(repr=False)
    _origins: SourceMap = field(repr=False)
    _own_values: dict[str, Any] = field(repr=False)  # keys of the user's own naming that --set pinned

    def error(self, key: str, message: str) -> InputError:
        """An error that points at the place where `key` got its value."""
        swept = [f"parameters.{outer}" for outer in enclosing_keys(key) if outer in self.config.parameters]
        return InputError(self._origins.describe(key, message, written_at=swept[0] if swept else key))

    def settings(self, params: Mapping[str, Any]) -> Settings:
        """One trial's `model`, `data` and `training`, and any keys of the user's own naming."""
        tree = self._fixed_settings()
        for key, value in {**self._own_values, **params}.items():
            put(tree, key, deepcopy(value))
        search, training = self.config.search, tree["training"]
        if power := _SCALING_POWERS[search.learning_rate_scaling]:
            training["learning_rate"] *= (training["batch_size"] / search.reference_batch_size) ** power
        return Settings(tree)

    def data_source(self, params: Mapping[str, Any]) -> DataSource | None:
        """Where one trial's rows come from. None for an own Trainer, which brings its data."""
        if is_custom_trainer(self.config.task):
            return None
        data = self.settings(params)["data"]
        names = ("loader", "loader_kwargs", "columns", "validation_fraction", "seed", "encoding", "delimiter")
        return DataSource(
            folder=str(self.path.parent),
            files={split: path for split, path in (data["files"] or {}).items() if path},
            hub=HubSource(**data["hub"]) if data["hub"] else None,
            decimal=data["decimal"],
            test_fraction=data["test_fraction"],
            **{name: data[name] for name in names},
        )

    def memory(self) -> MemorySpec:
        memory = self.config.memory
        limit_bytes = parse_bytes(memory.limit) if memory.limit else None
        return MemorySpec(memory.min_batch_size, limit_bytes, memory.on_oom, memory.allow_inexact)

    def resolved(self) -> dict[str, Any]:
        """JSON-able data that loads as the same sweep, but for passwords, which are hidden."""
        tree = as_plain_data(self.config) | self._fixed_settings()
        tree["parameters"] |= {key: {"values": [value]} for key, value in self._own_values.items()}
        tree["mlflow"]["tracking_uri"] = redact_uri(self.config.mlflow.tracking_uri)
        return escape(without_secrets({name: tree[name] for name in SweepConfig.model_fields}))

    def _fixed_settings(self) -> dict[str, Any]:
        tree = {section: as_plain_data(getattr(self.config, section)) for section in SWEEPABLE_SECTIONS}
        for key, option in self.catalog.options.items():
            if find(tree, key) is None:
                put(tree, key, option.get_default(call_default_factory=True))
        # Whatever is absent here is left to Trainer, or to the user's script.
        for name in ("batch_size", "optim_kwargs"):
            if not tree["training"][name]:
                del tree["training"][name]
        return tree


def load_config(path: Path, overrides: Sequence[str] = (), locations_only: bool = False) -> LoadedConfig:
    """Reads and checks a config. Raises InputError, with one line for each problem.

    `locations_only` reads just where the results are kept. That is quick, and needs neither the data nor
    the variables that name it.
    """
    tree = _read_tree(path)
    lines = dict(key_lines(tree))
    problems = ConfigErrors(SourceMap(str(path), lines | {"": min(lines.values(), default=1)}))
    own_nodes = apply_overrides(tree, overrides, problems)
    if locations_only:
        own_nodes = {}
        tree = {key: tree[key] for key in _PLACES if key in tree} | {
            "task": Scalar("any:task"),
            "parameters": {},
        }
        if isinstance(retrain := tree.get("retrain"), dict):
            for rule in set(retrain) & set(RetrainConfig.model_fields) - {"model", "alias"}:
                del retrain[rule]
    tree = substitute(tree, "", problems)
    # The file itself may be a link, as a mounted Kubernetes ConfigMap's is: paths start beside the link.
    folder = path.parent.resolve()
    checker = make_checker(tree, folder, problems)
    config = assemble(tree, path.stem, checker)
    own_values = {key: _own_value(key, node, checker) for key, node in own_nodes.items()}
    problems.raise_any()
    return LoadedConfig(
        folder / path.name, config, problems.warnings, checker.catalog, problems.origins, own_values
    )


def _read_tree(path: Path) -> dict[str, Any]:
    try:
        tree = parse(read_text(path))
    except UnreadableError as error:
        raise InputError(f"{path}:{error.line}: {error}" if error.line else f"{path}: {error}") from None
    if not isinstance(tree, dict):
        is_empty = isinstance(tree, Scalar) and tree.is_null
        found = "the file is empty" if is_empty else f"the file holds {shown(tree)}"
        raise InputError(f"{path}: {found}, but a config is a mapping with task, model, data and parameters")
    return tree


def _own_value(key: str, node: Any, checker: Checker) -> Any:
    try:
        setting = swept_setting(key, checker.catalog)
    except ValueError as error:
        checker.problems.add(key, str(error))
        return None
    return checker.check(setting, substitute(node, key, checker.problems), key)

"""Writes a stored config as YAML that a person would keep."""

import io
import re
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, PlainScalarString

from orchestrator.config.as_written import Written, as_written
from orchestrator.config.dotted_keys import find, flatten, is_within
from orchestrator.config.schema import sections
from trials.masking.names import MASK
from trials.tasks import is_custom_trainer

_PLAIN = re.compile(r"(?!(true|false|yes|no|null)$)[a-z_/]([\w./:-]*[\w/])?", re.ASCII | re.IGNORECASE)
_BUILT_IN_SECTIONS: dict[str, type[BaseModel]] = {"model": sections.ModelConfig, "data": sections.DataConfig}


def config_text(config: dict[str, Any], limits: list[str], written: Written) -> tuple[str, list[str]]:
    """Returns the YAML, and the limits that are its first comments, with one more if secrets are missing."""
    is_custom, config = is_custom_trainer(config["task"]), as_written(config, written)
    # A value that a parameter always overrides would mislead.
    for key, space in config["parameters"].items():
        outer, _, name = key.rpartition(".")
        is_settings = outer in (*sections.SWEEPABLE_SECTIONS, "model.lora") or is_within(outer, "script")
        is_always = isinstance(space, list) or not space.keys() & {"when", "from"}
        if is_settings and is_always and isinstance(fixed := find(config, outer), dict):
            fixed.pop(name, None)
    if "script" in config:
        config["script"] = {name: each for name, each in config["script"].items() if each}
    if hidden := [key for key, value in flatten(config).items() if MASK in str(value)]:
        limits = [*limits, f"Secrets are not stored. Put them back in place of *** in {', '.join(hidden)}."]
    comments = "".join(f"# {ascii(limit)[1:-1]}\n" for limit in limits)
    styled = _styled(_without_defaults(config, is_custom))
    for space in styled["parameters"].values():
        space.fa.set_flow_style()
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1 << 20
    yaml.dump(styled, text)
    return comments + text.getvalue(), limits


def _without_defaults(config: dict[str, Any], is_custom: bool) -> dict[str, Any]:
    typed = {} if is_custom else dict(_BUILT_IN_SECTIONS)
    for name, default in sections.SweepConfig.model_construct():
        # All of `training` stays, because a custom Trainer has other defaults.
        if isinstance(default, BaseModel) and name in config and name != "training":
            typed[name] = type(default)
    shortened = config | {name: _changed(config[name], section) for name, section in typed.items()}
    changed = _changed(shortened, sections.SweepConfig)
    return {name: value for name, value in changed.items() if value != {} or name == "parameters"}


def _changed(values: dict[str, Any], section: type[BaseModel]) -> dict[str, Any]:
    defaults = dict(section.model_construct())
    return {name: value for name, value in values.items() if name not in defaults or value != defaults[name]}


def _styled(value: Any) -> Any:
    """Quotes text such as 0,5 or yes, which ruamel leaves bare and a config reads as another type."""
    if isinstance(value, dict):
        return CommentedMap({_styled(name): _styled(item) for name, item in value.items()})
    if isinstance(value, list):
        items = CommentedSeq(map(_styled, value))
        if not any(isinstance(item, dict) for item in value):
            items.fa.set_flow_style()
        return items
    is_text = isinstance(value, str) and not isinstance(value, PlainScalarString)
    needs_quotes = is_text and not _PLAIN.fullmatch(value)
    return DoubleQuotedScalarString(value) if needs_quotes else value

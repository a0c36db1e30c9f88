"""Writes a config that runs one trial with the winner's settings."""

import io
import re
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from orchestrator.config.dotted_keys import find, flatten, is_within
from orchestrator.config.parsing.env_vars import escape
from orchestrator.config.schema import sections
from orchestrator.config.validation.script import ARGS, argument_names, overrules
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.report.page.history import TrialCurves
from trials.tasks import is_custom_trainer

SUFFIX = "-winner"  # Under the sweep's own name, the rerun would become its latest sweep.
MAX_NAME_BYTES = 90
_PLAIN = re.compile(r"(?!(true|false|yes|no|null)$)[a-z_/]([\w./:-]*[\w/])?", re.ASCII | re.IGNORECASE)
_BUILT_IN_SECTIONS: dict[str, type[BaseModel]] = {"model": sections.ModelConfig, "data": sections.DataConfig}


@dataclass(frozen=True)
class Reproduction:
    yaml: str
    limits: list[str]  # where a run of it will differ from the winner, or needs an edit


def reproduction(state: SweepState, winner: Trial, history: TrialCurves) -> Reproduction:
    config = deepcopy(state.config)
    config.pop("retrain", None)
    name = config["name"].encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    config["name"] = name + SUFFIX
    scaling = ("learning_rate_scaling", "reference_batch_size")
    config["search"] = {key: config["search"][key] for key in scaling}
    # A scheduler stops no trial that runs alone, but it decides when the trial is evaluated.
    if config["scheduler"]["type"] == "pbt":
        config["scheduler"]["type"] = "asha"
    # A key with no condition that no trial was given has been pinned with --set.
    pinned = {
        key: space["values"]
        for key, space in config["parameters"].items()
        if key not in winner.params and "when" not in space
    }
    config["parameters"] = pinned | {key: [value] for key, value in escape(winner.params).items()}
    limits = _limits(winner, history)
    has_shrunk = winner.batch_size not in (None, history.requested_batch_size)
    if has_shrunk and config["memory"]["on_oom"] == "shrink":
        _fix_the_shrunk_batch(config, winner, history)
        limits.append(
            f"Trial {winner.id} asked for a batch of {history.requested_batch_size} and shrank to "
            f"{winner.batch_size}, which this config asks for on any hardware."
        )
    for key in config["parameters"]:  # A value that a parameter overrides would mislead.
        outer, _, name = key.rpartition(".")
        is_settings = outer in sections.SWEEPABLE_SECTIONS or is_within(outer, "script")
        if is_settings and isinstance(fixed := find(config, outer), dict):
            fixed.pop(name, None)
    if "script" in config:
        config["script"] = {name: each for name, each in config["script"].items() if each}
    if hidden := [key for key, value in flatten(config).items() if "***" in str(value)]:
        limits.append(f"Secrets are not stored. Put them back in place of *** in {', '.join(hidden)}.")
    comments = "".join(f"# {ascii(limit)[1:-1]}\n" for limit in limits)
    return Reproduction(comments + _as_yaml(_without_defaults(config)), limits)


def _limits(winner: Trial, history: TrialCurves) -> list[str]:
    limits = []
    if winner.is_mutated:
        limits.append(
            f"This cannot reproduce trial {winner.id}: population-based training gave it the weights of "
            f"trial {history.donors[-1]} and changed its values on the way. The config trains from the "
            "start with its last values."
        )
    if winner.outcome == "stopped_early":
        limits.append(
            f"Trial {winner.id} was stopped after {winner.examples_seen:,} examples. A rerun may go further."
        )
    if winner.exactness == "approximate":
        limits.append("Splitting its batches changed the gradient, so other memory gives another result.")
    if winner.is_unverified:
        limits.append("Splitting its batches could not be verified, so other memory may give another result.")
    return limits


def _fix_the_shrunk_batch(config: dict[str, Any], winner: Trial, history: TrialCurves) -> None:
    parameters, search = config["parameters"], config["search"]
    parameters["training.batch_size"] = [winner.batch_size]
    if "script" in config:
        swept = [key.removeprefix(f"{ARGS}.") for key in parameters]
        names = [*argument_names(config["script"]["args"]), *swept]
        parameters |= {f"{ARGS}.{name}": [None] for name in names if overrules("batch_size", name)}
    config["memory"]["on_oom"] = "split"
    if search["learning_rate_scaling"] != "none" and not winner.is_mutated:
        # The rate was scaled for the batch that was asked for.
        parameters["training.learning_rate"] = [history.settings["training"]["learning_rate"]]
        search["learning_rate_scaling"] = "none"


def _without_defaults(config: dict[str, Any]) -> dict[str, Any]:
    typed = {} if is_custom_trainer(config["task"]) else dict(_BUILT_IN_SECTIONS)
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


def _as_yaml(config: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1 << 20
    yaml.dump(_styled(config), text)
    return text.getvalue()


def _styled(value: Any) -> Any:
    """Quotes text such as 0,5 or yes, which ruamel leaves bare and a config reads as another type."""
    if isinstance(value, dict):
        return {_styled(name): _styled(item) for name, item in value.items()}
    if isinstance(value, list):
        items = CommentedSeq(map(_styled, value))
        items.fa.set_flow_style()
        return items
    needs_quotes = isinstance(value, str) and not _PLAIN.fullmatch(value)
    return DoubleQuotedScalarString(value) if needs_quotes else value

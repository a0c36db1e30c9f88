"""Writes a config that runs one trial with the winner's settings."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from orchestrator.config.parsing.env_vars import escape
from orchestrator.config.validation.script import ARGS, argument_names, overrules
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.report.page.config_text import config_text
from orchestrator.report.page.history import TrialCurves

SUFFIX = "-winner"  # Under the sweep's own name, the rerun would become its latest sweep.
MAX_NAME_BYTES = 90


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
        if key not in winner.params and "values" in space and "when" not in space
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
    return Reproduction(*config_text(config, limits, {}))  # A variable may since have changed.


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

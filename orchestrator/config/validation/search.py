"""Checks what the search's keys need of the rest of the config."""

from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.schema.sections import SweepConfig


def check_search(config: SweepConfig, is_custom_trainer: bool, problems: ConfigErrors) -> None:
    if problems.found_in("parameters", "search", "training"):
        return

    def is_set(name: str) -> bool:
        swept = config.parameters.get(f"training.{name}")
        return (swept is not None and not swept.when) or getattr(config.training, name, None) is not None

    search = config.search
    needed = ("learning_rate", "batch_size") if is_custom_trainer else ("learning_rate",)
    if search.learning_rate_scaling != "none" and (missing := [name for name in needed if not is_set(name)]):
        problems.add("search.learning_rate_scaling", f"set or sweep training.{missing[0]}, which it works on")
    if search.learning_rate_scaling != "none" and config.memory.on_oom == "shrink":
        problems.warn(
            "search.learning_rate_scaling",
            "a trial whose batch shrinks keeps the rate of the batch that it asked for",
        )
    if search.finalists and "training.seed" in config.parameters:
        problems.add(
            "search.finalists", "they are rerun with other seeds, so training.seed cannot be swept too"
        )

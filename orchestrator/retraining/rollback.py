"""Moves the alias back to the version that the champion replaced."""

from orchestrator.config.loader import LoadedConfig
from orchestrator.retraining.decision_log import DecisionLog, Result
from orchestrator.retraining.packaging import DoesNotLoad
from orchestrator.retraining.registry import Registry
from trials.errors import InputError


def roll_back(loaded: LoadedConfig, registry: Registry) -> Result:
    subject = f"{registry.name}@{registry.alias}"
    registry.settle()
    champion = registry.champion()
    if champion is None:
        raise loaded.error(
            "retrain.model", f"the registry has no {subject}, so there is nothing to roll back"
        )
    stays = f"{subject} stays on version {champion.number}"
    if (number := champion.value("previous_version")) is None:
        raise InputError(f"{stays}: it replaced no earlier champion")
    if (previous := registry.version(number)) is None:
        raise InputError(
            f"{stays}: version {number}, which it replaced, is deleted. Move the alias in MLflow"
        )
    history = DecisionLog(loaded, registry)
    try:
        registry.move_alias(previous, away_from=champion)
    except DoesNotLoad as error:
        raise InputError(f"{stays}: version {number} does not load ({error})") from None
    registry.mark(champion, "rolled_back")
    result = Result(
        "rolled_back", f"the alias was moved back from version {champion.number} on request", number
    )
    history.record(result)
    return result

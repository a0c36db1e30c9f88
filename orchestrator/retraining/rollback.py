"""Moves the alias back to the version that the champion replaced."""

from pathlib import Path

from orchestrator.retraining.decision import Result
from orchestrator.retraining.load_check import CannotCheck, LoadCheck
from orchestrator.tracking.models.decision_log import DecisionLog
from orchestrator.tracking.models.packaging import DoesNotLoad
from orchestrator.tracking.models.registry import Registry
from trials.errors import InputError, SettingError
from trials.storage import StorageFailed


def roll_back(
    registry: Registry, experiment: str, output_dir: Path, check: LoadCheck | None = None
) -> Result:
    subject = registry.subject
    registry.reconcile()
    champion = registry.champion()
    if champion is None:
        raise SettingError(
            "retrain.model", f"the registry has no {subject}, so there is nothing to roll back"
        )
    stays = f"{subject} stays on version {champion.number}"
    if (number := champion.value("previous_version")) is None:
        raise InputError(f"{stays}: it replaced no earlier champion")
    if (previous := registry.version(number)) is None:
        problem = f"version {number}, which it replaced, is deleted"
        raise InputError(f"{stays}: {problem}. Move the alias in MLflow")
    log = DecisionLog(registry, experiment, output_dir)
    try:
        registry.move_alias(previous, champion, check or LoadCheck())
    except CannotCheck as error:
        raise StorageFailed(f"{stays}: version {number} could not be checked ({error})") from None
    except DoesNotLoad as error:
        raise InputError(f"{stays}: version {number} does not load ({error})") from None
    registry.mark(champion, "rolled_back")
    reason = f"the alias was moved back from version {champion.number} on request"
    result = Result("rolled_back", reason, number)
    log.record(result.as_data())
    return result

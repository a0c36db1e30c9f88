"""Registers a sweep's winner and moves the alias to it, if it beats the champion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.uris import without_secrets
from orchestrator.ledger.state import Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.retraining.decision import CHALLENGER, CannotScore, Comparison, decide
from orchestrator.retraining.load_check import CannotCheck, LoadCheck, worker_resources
from orchestrator.tracking.models.packaging import DoesNotLoad
from orchestrator.tracking.models.registry import CannotDownload, Registry, Version
from trials.spec import Goal
from trials.storage import StorageFailed


@dataclass(frozen=True)
class Contest:
    """Holds the comparison, and what a promotion would store."""

    comparison: Comparison
    notes: list[str]  # what a reader must know before trusting it
    facts: dict[str, Any]
    evaluation: dict[str, Any] | None = None  # of a custom Trainer's model


def challenge(
    loaded: LoadedConfig,
    registry: Registry,
    folder: SweepFolder,
    winner: Trial,
    goal: Goal,
    against: Callable[[Version | None], Contest],
) -> tuple[bool, str, Comparison]:
    """Returns whether the winner is promoted, and why. It goes on with a version that a killed job made."""
    if winner.run_id is None:
        raise StorageFailed("MLflow lacks the sweep's runs, so its winner cannot be registered")
    champion, version = registry.champion(), registry.made_by(folder.id)
    previous = champion.number if champion else None
    if version and version.status == "pending" and _is_outdated(version, previous, loaded):
        registry.delete(version)
        version = None
    if version is None:
        contest = against(champion)
        comparison = contest.comparison
        is_better, reason = decide(loaded.config.retrain, goal, comparison)
        reason = "; ".join([reason, *contest.notes])
        if not is_better:
            return False, reason, comparison
        facts = {
            "params": winner.params,
            "settings": without_secrets(dict(loaded.settings(winner.params))),
            **contest.facts,
            "resources": worker_resources(loaded.config.resources, winner.tier),
            "previous_version": previous,
            "rules": loaded.resolved()["retrain"],
            "comparison": vars(comparison),
            "reason": reason,
        }
        weights = folder.model(winner.id)
        version = registry.register(weights, winner.run_id, folder.id, facts, contest.evaluation)
    if version.status == "pending":
        try:
            check = LoadCheck(loaded.config.ray.address, loaded.config.recovery)
            registry.move_alias(version, champion, check)
        except (CannotDownload, CannotCheck) as error:
            raise CannotScore("new version", error) from None
        except DoesNotLoad as error:
            registry.delete(version)
            raise CannotScore(CHALLENGER, f"from the registry: {error}") from None
    return True, version.value("reason"), Comparison(**version.value("comparison"))


def _is_outdated(version: Version, champion: int | None, loaded: LoadedConfig) -> bool:
    """Returns whether the version was chosen over another champion, or by other rules, than today's."""
    rules = loaded.resolved()["retrain"]
    return (version.value("previous_version"), version.value("rules")) != (champion, rules)

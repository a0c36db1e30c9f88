"""One run of `retrain`. Each step can be repeated, so the next run finishes what a killed one began."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.sections import DataConfig
from orchestrator.config.uris import without_secrets
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import Inputs
from orchestrator.report.terminal import Terminal
from orchestrator.retraining.decision import Comparison, decide
from orchestrator.retraining.decision_log import DecisionLog, Result
from orchestrator.retraining.packaging import WEIGHTS, DoesNotLoad
from orchestrator.retraining.registry import CannotDownload, Registry, Version
from orchestrator.retraining.retrain_runs import (
    RetrainRun,
    attempt_fingerprint,
    clear_old_sweeps,
    unfinished_run,
)
from orchestrator.signals import Signals
from orchestrator.tracking.sync import sync_sweeps
from trials.storage import StorageFailed

TEST_FRACTION = 0.1
FailureKind = Literal["interrupted", "no model", "failure"] | None


def with_held_out_data(loaded: LoadedConfig) -> LoadedConfig:
    config = loaded.config
    if not isinstance(config.data, DataConfig):
        raise loaded.error(
            "task",
            "retrain needs a built-in task: it cannot fingerprint or serve what your own Trainer builds. "
            "Schedule `sweep` instead, and take the model from its summary",
        )
    if "data.test_fraction" in config.parameters:
        raise loaded.error("data.test_fraction", "every trial must hold out the same rows. Give one value")
    data = config.data.model_copy(update={"test_fraction": config.data.test_fraction or TEST_FRACTION})
    return replace(loaded, config=config.model_copy(update={"data": data}))


class Retrainer:
    def __init__(
        self, loaded: LoadedConfig, registry: Registry, terminal: Terminal, signals: Signals
    ) -> None:
        self._loaded = loaded
        self._registry = registry
        self._terminal = terminal
        self._signals = signals
        self._subject = f"{registry.name}@{registry.alias}"
        self._history = DecisionLog(loaded, registry)
        self._test_fraction = 0.0  # of the training rows, if the data has no test split of its own

    def run(self, scratch: Path, force: bool) -> tuple[Result, FailureKind]:
        loaded, terminal = self._loaded, self._terminal
        checked = Inputs(loaded, scratch / "data")
        inputs = checked.check()
        if any(each.is_test_split_off for each in checked.all_splits()):
            self._test_fraction = loaded.resolved()["data"]["test_fraction"]
        sync_sweeps(loaded, terminal.warn)  # closes the runs of a night that was killed
        retrain_run = unfinished_run(loaded, self._subject, inputs)
        self._registry.settle(None if retrain_run is None else retrain_run.folder.id)
        is_known = self._history.last_attempt(self._champion_number()) == attempt_fingerprint(
            loaded.resolved(), inputs
        )
        if retrain_run is None and is_known and not force:
            reason = "the data, the config and the base model are those of the last finished attempt"
            result = Result("skipped", reason, self._champion_number())
            self._history.record(result)
            return result, None
        if retrain_run is None:
            retrain_run = RetrainRun(
                SweepFolder.create(loaded.config.output_dir, loaded.config.name), self._subject
            )
            retrain_run.write()
        else:
            terminal.say(f"Taking up {retrain_run.folder.id}, which reached no decision.")
        return self._attempt(retrain_run)

    def _attempt(self, retrain_run: RetrainRun) -> tuple[Result, FailureKind]:
        from orchestrator.retraining.scoring import CHALLENGER, CannotScore
        from orchestrator.sweep.driver import run_sweep

        champion = self._registry.champion()
        first = [params] if champion and (params := champion.value("params")) else []
        summary = run_sweep(self._loaded, self._terminal, self._signals, retrain_run.folder, first)
        if summary["status"] == "interrupted":
            reason = f"the sweep was cut short ({summary['reason']}), and the next run resumes it"
            return Result("kept", reason, champion.number if champion else None, summary), "interrupted"
        state = read_state(retrain_run.folder.ledger)
        trouble: FailureKind = None
        is_promoted, is_over, comparison = False, True, None
        try:
            if winner := state.winner():
                is_promoted, reason, comparison = self._challenge(retrain_run, state, winner)
            else:
                reason, trouble = (
                    f"no trial gave a usable model: see {retrain_run.folder.summary}",
                    "no model",
                )
        except CannotScore as error:
            # Unless the challenger is at fault, the next run needs only to score again.
            reason, trouble, is_over = str(error), "failure", error.who == CHALLENGER
        decision: Any = "promoted" if is_promoted else "kept"
        result = Result(decision, reason, self._champion_number(), summary, comparison)
        # An attempt in trouble is not finished: the next night tries again, and does not skip in silence.
        attempt = "unfinished" if trouble else attempt_fingerprint(state.config, state.inputs)
        self._history.record(result, attempt, has_failed=trouble is not None)
        if is_over:
            retrain_run.write(decision)
            clear_old_sweeps(self._loaded, self._subject, self._terminal.warn)
        return result, trouble

    def _challenge(
        self, retrain_run: RetrainRun, state: SweepState, winner: Trial
    ) -> tuple[bool, str, Comparison]:
        from orchestrator.retraining.scoring import CHALLENGER, CannotScore

        loaded, registry = self._loaded, self._registry
        if winner.run_id is None:
            raise StorageFailed("MLflow lacks the sweep's runs, so its winner cannot be registered")
        champion, version = registry.champion(), registry.made_by(retrain_run.folder.id)
        previous = champion.number if champion else None
        if version and version.status == "pending" and self._is_outdated(version, previous):
            registry.delete(version)
            version = None
        if version is None:
            comparison = self._compare(retrain_run, winner, champion)
            is_better, reason = decide(loaded.config.retrain, state.goal, comparison)
            if champion and self._test_fraction and not champion.value("test_fraction"):
                reason += "; the champion may have trained on these rows, so its score may be too good"
            if not is_better:
                return False, reason, comparison
            facts = {
                "params": winner.params,
                "settings": without_secrets(dict(loaded.settings(winner.params))),
                "data_fingerprint": state.inputs["data"],
                "base_model_fingerprint": state.inputs["base model"],
                "test_fraction": self._test_fraction,
                "previous_version": previous,
                "rules": loaded.resolved()["retrain"],
                "comparison": vars(comparison),
                "reason": reason,
            }
            version = registry.register(
                retrain_run.folder.model(winner.id), winner.run_id, retrain_run.folder.id, facts, reason
            )
        if version.status == "pending":
            try:
                registry.move_alias(version, away_from=champion)
            except CannotDownload as error:
                raise CannotScore("new version", error) from None
            except DoesNotLoad as error:
                registry.delete(version)
                raise CannotScore(CHALLENGER, f"from the registry: {error}") from None
        return True, version.value("reason"), Comparison(**version.value("comparison"))

    def _is_outdated(self, version: Version, champion: int | None) -> bool:
        """Whether it was chosen over another champion, or by other rules, than today's."""
        rules = self._loaded.resolved()["retrain"]
        return (version.value("previous_version"), version.value("rules")) != (champion, rules)

    def _compare(self, retrain_run: RetrainRun, winner: Trial, champion: Version | None) -> Comparison:
        from orchestrator.retraining.scoring import CHALLENGER, CHAMPION, CannotScore, compare_on_cluster

        folders, params = {CHALLENGER: retrain_run.folder.model(winner.id)}, dict(winner.params)
        if champion is not None:
            try:
                folders[CHAMPION] = self._registry.download(champion) / WEIGHTS
            except CannotDownload as error:
                raise CannotScore(CHAMPION, f"{error}. If its files are lost for good, roll back") from None
            if self._test_fraction and champion.value("test_fraction"):
                # A larger share holds every smaller one, and the champion has trained on the difference.
                params["data.test_fraction"] = min(self._test_fraction, champion.value("test_fraction"))
        self._terminal.say(f"Scoring the {' and the '.join(folders)} on the held-out data")
        return compare_on_cluster(self._loaded, winner, params, folders, self._terminal, self._signals)

    def _champion_number(self) -> int | None:
        champion = self._registry.champion()
        return champion.number if champion else None

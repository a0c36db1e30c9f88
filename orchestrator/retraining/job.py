"""Runs `retrain` once. Each step can be repeated, so the next run finishes what a killed one began."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.config.schema.sections import DataConfig
from orchestrator.config.uris import without_secrets
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import FINGERPRINT_FORMAT, Inputs
from orchestrator.report.terminal import Terminal
from orchestrator.retraining.decision import Comparison, Result, decide
from orchestrator.retraining.retrain_runs import RetrainRun, attempt_fingerprint, clear_weights, newest_runs
from orchestrator.signals import Signals
from orchestrator.sweep import resume
from orchestrator.sweep.sync import sync_sweeps
from orchestrator.tracking.models.decision_log import DecisionLog
from orchestrator.tracking.models.packaging import WEIGHTS, DoesNotLoad
from orchestrator.tracking.models.registry import CannotDownload, Registry, Version
from trials.errors import InputError, SettingError
from trials.storage import StorageFailed

TEST_FRACTION = 0.1
FailureKind = Literal["interrupted", "no model", "failure"] | None


def with_held_out_data(loaded: LoadedConfig) -> LoadedConfig:
    """Returns the config with a test split, on which the two models are compared."""
    config = loaded.config
    if not isinstance(config.data, DataConfig):
        raise SettingError(
            "task",
            "retrain needs a built-in task: it cannot fingerprint or serve what a custom Trainer builds. "
            "Schedule `sweep` instead, and take the model from its summary",
        )
    if "data.test_fraction" in config.parameters:
        raise SettingError("data.test_fraction", "every trial must hold out the same rows. Give one value")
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
        self._log = DecisionLog(registry, loaded.config.mlflow.experiment, loaded.config.output_dir)
        self._inputs = Inputs(loaded, registry.scratch / "data")  # The sweep and the comparison share them.
        self._test_fraction = 0.0  # of the training rows, if the data has no test split of its own

    def run(self, force: bool) -> tuple[Result, FailureKind]:
        loaded, config, registry = self._loaded, self._loaded.config, self._registry
        inputs, resolved = self._inputs, loaded.resolved()
        inputs.check()
        if any(each.is_test_split_off for each in inputs.all_splits()):
            self._test_fraction = resolved["data"]["test_fraction"]
        sync_sweeps(loaded, self._terminal.warn)  # This closes the MLflow runs of a killed job.
        run = next(newest_runs(config.output_dir, config.name, registry.subject), None)
        if run and not run.decision and self._can_resume(read_state(run.folder.ledger)):
            registry.reconcile(run.folder.id)
            self._terminal.say(f"Resuming {run.folder.id}, which reached no decision.")
            return self._attempt(run)
        registry.reconcile()
        champion = registry.champion_number()
        formats = range(1, FINGERPRINT_FORMAT + 1)
        unchanged = [attempt_fingerprint(resolved, inputs.fingerprints(each), each) for each in formats]
        if not force and self._log.last_attempt(champion) in unchanged:
            reason = "the data, the config and the base model are those of the last finished attempt"
            result = Result("skipped", reason, champion)
            self._log.record(result.as_data())
            return result, None
        run = RetrainRun(SweepFolder.create(config.output_dir, config.name), registry.subject)
        run.write()
        return self._attempt(run)

    def _can_resume(self, state: SweepState) -> bool:
        inputs = self._inputs.fingerprints(state.fingerprint_format)
        return not resume.differences(state, self._loaded.resolved(), inputs)

    def _attempt(self, run: RetrainRun) -> tuple[Result, FailureKind]:
        # These import Ray, which a skipped run does not need.
        from orchestrator.retraining.scoring import CHALLENGER, CannotScore
        from orchestrator.sweep.driver import run_sweep

        config, champion = self._loaded.config, self._registry.champion()
        first = [params] if champion and (params := champion.value("params")) else []
        for sample in self._inputs.samples:  # The files may be overwritten before the comparison.
            with suppress(InputError):  # The comparison reports it.
                self._inputs.splits(sample | self._held_out(champion))
        summary = run_sweep(self._loaded, self._terminal, self._signals, run.folder, first, self._inputs)
        if summary["status"] == "interrupted":
            reason = f"the sweep was cut short ({summary['reason']}), and the next run resumes it"
            return Result("kept", reason, champion.number if champion else None, summary), "interrupted"
        state = read_state(run.folder.ledger)
        failure: FailureKind = None
        is_promoted, is_over, comparison = False, True, None
        try:
            if winner := state.winner():
                is_promoted, reason, comparison = self._challenge(run.folder, state, winner)
            else:
                reason, failure = f"no trial gave a usable model: see {run.folder.summary}", "no model"
        except CannotScore as error:
            # Unless the challenger is at fault, the next run needs only to score again.
            reason, failure, is_over = str(error), "failure", error.who == CHALLENGER
        decision: Any = "promoted" if is_promoted else "kept"
        result = Result(decision, reason, self._registry.champion_number(), summary, comparison)
        # A failed attempt gets no fingerprint, so that the next run tries again instead of skipping.
        attempt = attempt_fingerprint(state.config, state.inputs, state.fingerprint_format)
        self._log.record(
            result.as_data(), "unfinished" if failure else attempt, has_failed=failure is not None
        )
        if is_over:
            replace(run, decision=decision).write()
            runs = list(newest_runs(config.output_dir, config.name, run.subject))
            clear_weights(runs[config.retrain.keep_sweeps :], config.storage, self._terminal.warn)
        return result, failure

    def _challenge(
        self, folder: SweepFolder, state: SweepState, winner: Trial
    ) -> tuple[bool, str, Comparison]:
        from orchestrator.retraining.scoring import CHALLENGER, CannotScore

        loaded, registry = self._loaded, self._registry
        if winner.run_id is None:
            raise StorageFailed("MLflow lacks the sweep's runs, so its winner cannot be registered")
        champion, version = registry.champion(), registry.made_by(folder.id)
        previous = champion.number if champion else None
        if version and version.status == "pending" and self._is_outdated(version, previous):
            registry.delete(version)
            version = None
        if version is None:
            comparison = self._compare(folder, winner, champion)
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
            version = registry.register(folder.model(winner.id), winner.run_id, folder.id, facts, reason)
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
        """Returns whether the version was chosen over another champion, or by other rules, than today's."""
        rules = self._loaded.resolved()["retrain"]
        return (version.value("previous_version"), version.value("rules")) != (champion, rules)

    def _held_out(self, champion: Version | None) -> Params:
        """Returns the setting that holds out only rows on which neither model has trained."""
        theirs = champion.value("test_fraction") if champion else None
        # A larger share holds every smaller one, and the champion has trained on the difference.
        return (
            {"data.test_fraction": min(self._test_fraction, theirs)} if self._test_fraction and theirs else {}
        )

    def _compare(self, folder: SweepFolder, winner: Trial, champion: Version | None) -> Comparison:
        from orchestrator.retraining.scoring import CHALLENGER, CHAMPION, CannotScore, compare_on_cluster

        folders, params = {CHALLENGER: folder.model(winner.id)}, winner.params | self._held_out(champion)
        if champion is not None:
            try:
                folders[CHAMPION] = self._registry.download(champion) / WEIGHTS
            except CannotDownload as error:
                raise CannotScore(CHAMPION, f"{error}. If its files are lost for good, roll back") from None
        self._terminal.say(f"Scoring the {' and the '.join(folders)} on the held-out data")
        return compare_on_cluster(
            self._loaded, self._inputs, winner, params, folders, self._terminal, self._signals
        )

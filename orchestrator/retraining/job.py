"""Runs `retrain` once. Each step can be repeated, so the next run finishes what a killed one began."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.config.schema.sections import DataConfig
from orchestrator.config.secrets import with_masks_of
from orchestrator.config.uris import without_secrets
from orchestrator.ledger.event_log import config_as_stored, read_state
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import FINGERPRINT_FORMAT, Inputs
from orchestrator.report.terminal import Terminal
from orchestrator.retraining.decision import CHALLENGER, CHAMPION, CannotScore, Comparison, Result, decide
from orchestrator.retraining.load_check import CannotCheck, LoadCheck, worker_resources
from orchestrator.retraining.retrain_runs import (
    RetrainRun,
    attempt_fingerprint,
    clear_weights,
    in_paths_of_run,
    move_since,
    newest_runs,
)
from orchestrator.schedulers.time_budget import TimeBudget
from orchestrator.signals import Signals
from orchestrator.sweep import resume
from orchestrator.sweep.leftovers import clear_leftovers
from orchestrator.sweep.services import Services
from orchestrator.sweep.sync import sync_each, sync_sweep
from orchestrator.tracking.models.decision_log import DecisionLog
from orchestrator.tracking.models.packaging import WEIGHTS, DoesNotLoad
from orchestrator.tracking.models.registry import CannotDownload, Registry, Version
from trials.errors import InputError, SettingError
from trials.storage import StorageFailed

TEST_FRACTION = 0.1
FailureKind = Literal["interrupted", "no model", "failure"] | None


def with_held_out_data(loaded: LoadedConfig) -> LoadedConfig:
    """Returns the config with a test split, on which the two models are compared, unless a script has it."""
    config = loaded.config
    if not isinstance(config.data, DataConfig):
        if config.retrain.require_significance:
            raise SettingError(
                "retrain.require_significance",
                "a custom Trainer gives one score for all its test data, so the gain has no interval. "
                "Remove this key, and set retrain.min_improvement above the score's noise",
            )
        return loaded
    if "data.test_fraction" in loaded.swept:
        raise SettingError("data.test_fraction", "every trial must hold out the same rows. Give one value")
    data = config.data.model_copy(update={"test_fraction": config.data.test_fraction or TEST_FRACTION})
    return replace(loaded, config=config.model_copy(update={"data": data}))


@dataclass(frozen=True)
class Contest:
    """Holds the comparison, and what a promotion would store."""

    comparison: Comparison
    notes: list[str]  # what a reader must know before trusting it
    facts: dict[str, Any]
    evaluation: dict[str, Any] | None = None  # of a custom Trainer's model


class Retrainer:
    """Retrains a built-in task. A subclass has other data, and another way to compare two models."""

    UNCHANGED = "the data, the config and the base model"

    def __init__(
        self, loaded: LoadedConfig, registry: Registry, terminal: Terminal, signals: Signals
    ) -> None:
        self._loaded = loaded
        self._registry = registry
        self._terminal = terminal
        self._signals = signals
        self._log = DecisionLog(registry, loaded.config.mlflow.experiment, loaded.config.output_dir)
        self._inputs = Inputs(loaded, registry.scratch / "data")  # The sweep and the comparison share them.
        self._services = Services()
        self._budget = TimeBudget(loaded.config.search.max_minutes)
        self._test_fraction = 0.0  # of the training rows, if the data has no test split of its own
        self._data: str | None = None  # the fingerprint of data that the config does not name

    def run(self, force: bool) -> tuple[Result, FailureKind]:
        clear_leftovers(self._loaded.config)
        self._signals.deadline = self._budget.deadline(self._signals.began)
        with self._signals.within_deadline():
            self._inputs.check()
        self._refuse_other_kind()
        if warning := resume.unseen_sweeps(self._loaded):
            self._terminal.warn(warning)
        sync_each(self._loaded, self._terminal.warn)  # This closes the MLflow runs of a killed job.
        with self._services:
            with self._preparing():
                run = self._next_run(force)
            if isinstance(run, RetrainRun):
                return self._attempt(run)
        has_failed = run.decision != "skipped"
        self._log.record(run.as_data(), "unfinished" if has_failed else "", has_failed)
        return run, "failure" if has_failed else None

    def _refuse_other_kind(self) -> None:
        champion, is_custom = self._registry.champion(), self._loaded.catalog.custom_trainer
        if champion and champion.is_custom != is_custom:
            maker = "no custom Trainer's" if is_custom else f"a model of {champion.value('task')}"
            raise SettingError(
                "retrain.model",
                f"{self._registry.subject} is {maker}, so {self._loaded.config.task} cannot score it. "
                "Give this model another retrain.model, or delete that alias in MLflow",
            )

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Finds out what the data is. Its block decides whether to sweep."""
        if any(each.is_test_split_off for each in self._inputs.all_splits()):
            self._test_fraction = self._loaded.resolved()["data"]["test_fraction"]
        yield

    def _next_run(self, force: bool) -> RetrainRun | Result:
        """Returns the run to resume or to begin, or else why there is none."""
        config, registry = self._loaded.config, self._registry
        run = next(newest_runs(self._loaded, registry.subject), None)
        if run and not run.decision and self._can_resume(run, read_state(run.folder.ledger)):
            registry.check_writable()
            registry.reconcile(run.folder.id)
            self._terminal.say(f"Resuming {run.folder.id}, which reached no decision.")
            return run
        registry.reconcile()
        champion = registry.champion()
        number = champion.number if champion else None
        if not force and self._is_unchanged(run, self._as_masked_today(run, self._log.last_attempt(number))):
            return Result("skipped", f"{self.UNCHANGED} are those of the last finished attempt", number)
        registry.check_writable()
        try:
            if champion:
                self._check_champion(champion)
        except CannotScore as error:
            return Result("kept", str(error), number)
        run = RetrainRun(
            SweepFolder.create(config.output_dir, config.name), registry.subject, data=self._data
        )
        run.write()
        return run

    def _can_resume(self, run: RetrainRun, state: SweepState) -> bool:
        inputs = self._inputs.fingerprints(state.fingerprint_format)
        return resume.can_go_on(self._loaded, state, inputs)

    def _fingerprint(self, run: RetrainRun, state: SweepState) -> str:
        return attempt_fingerprint(state.config, state.inputs, state.fingerprint_format)

    def _is_unchanged(self, last: RetrainRun | None, attempt: str | None) -> bool:
        return attempt in [
            attempt_fingerprint(in_paths_of_run(last, loaded), self._inputs.fingerprints(each), each)
            for loaded in (self._loaded, self._loaded.with_earlier_default())
            for each in range(1, FINGERPRINT_FORMAT + 1)
        ]

    def _check_champion(self, champion: Version) -> None:
        """Raises CannotScore if a sweep would be in vain. A built-in task's model needs no other's code."""

    def _as_masked_today(self, last: RetrainRun | None, attempt: str | None) -> str | None:
        """Returns the attempt's fingerprint by today's rules, if its release masked the config otherwise."""
        if last is not None:
            with suppress(InputError):  # A damaged ledger leaves it as it is.
                state = read_state(last.folder.ledger)
                today = in_paths_of_run(last, resume.as_begun(self._loaded, state))
                state.config = with_masks_of(config_as_stored(last.folder.ledger), today)
                if self._fingerprint(last, state) == attempt:
                    state.config = today
                    return self._fingerprint(last, state)
        return attempt

    def _attempt(self, run: RetrainRun) -> tuple[Result, FailureKind]:
        from orchestrator.sweep.driver import run_sweep  # It imports Ray, which a skipped run does not need.

        config, champion = self._loaded.config, self._registry.champion()
        first = [params] if champion and (params := self._value(champion, "params")) else []
        for sample in self._inputs.samples:  # The files may be overwritten before the comparison.
            with suppress(InputError):  # The comparison reports it.
                self._inputs.splits(sample | self._held_out(champion))
        summary = run_sweep(
            self._loaded, self._terminal, self._signals, run.folder, first, self._inputs, self._services
        )
        if summary["status"] == "interrupted" or self._signals.received:
            cause = summary["reason"] if summary["status"] == "interrupted" else "by a signal at its end"
            reason = f"the sweep was cut short ({cause}), and the next run resumes it"
            return Result("kept", reason, champion.number if champion else None, summary), "interrupted"
        sync_sweep(self._loaded, run.folder, self._terminal.warn)  # It waits longer than a sweep does.
        state = read_state(run.folder.ledger)
        summary = summarise(state, run.folder)
        failure: FailureKind = None
        is_promoted, is_over, comparison = False, True, None
        try:
            if winner := state.winner():
                winner = replace(winner, params=move_since(run.folder.id, self._loaded)(winner.params))
                is_promoted, reason, comparison = self._challenge(run.folder, state, winner)
            else:
                reason, failure = f"no trial gave a usable model: see {run.folder.summary}", "no model"
        except CannotScore as error:
            # Unless the challenger is at fault, the next run needs only to score again.
            reason, failure, is_over = str(error), "failure", error.who == CHALLENGER
        decision: Any = "promoted" if is_promoted else "kept"
        result = Result(decision, reason, self._registry.champion_number(), summary, comparison)
        # A failed attempt gets no fingerprint, so that the next run tries again instead of skipping.
        attempt = "unfinished" if failure else self._fingerprint(run, state)
        self._log.record(result.as_data(), attempt, has_failed=failure is not None)
        if is_over:
            replace(run, decision=decision).write()
            runs = list(newest_runs(self._loaded, run.subject))
            clear_weights(runs[config.retrain.keep_sweeps :], config.storage, self._terminal.warn)
        return result, failure

    def _challenge(
        self, folder: SweepFolder, state: SweepState, winner: Trial
    ) -> tuple[bool, str, Comparison]:
        loaded, registry = self._loaded, self._registry
        if winner.run_id is None:
            raise StorageFailed("MLflow lacks the sweep's runs, so its winner cannot be registered")
        champion, version = registry.champion(), registry.made_by(folder.id)
        previous = champion.number if champion else None
        if version and version.status == "pending" and self._is_outdated(version, previous):
            registry.delete(version)
            version = None
        if version is None:
            self._signals.deadline = self._budget.deadline_to_compare(
                self._signals.deadline, time.monotonic()
            )
            contest = self._contest(folder, state, winner, champion)
            comparison = contest.comparison
            is_better, reason = decide(loaded.config.retrain, state.goal, comparison)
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

    def _is_outdated(self, version: Version, champion: int | None) -> bool:
        """Returns whether the version was chosen over another champion, or by other rules, than today's."""
        rules = self._loaded.resolved()["retrain"]
        return (version.value("previous_version"), version.value("rules")) != (champion, rules)

    def _value(self, version: Version, name: str) -> Any:
        """Returns a stored value in today's paths."""
        return move_since(version.tags.get("retrain.sweep"), self._loaded)(version.value(name))

    def _held_out(self, champion: Version | None) -> Params:
        """Returns the setting that holds out only rows on which neither model has trained."""
        theirs = champion.value("test_fraction") if champion else None
        # A larger share holds every smaller one, and the champion has trained on the difference.
        return (
            {"data.test_fraction": min(self._test_fraction, theirs)} if self._test_fraction and theirs else {}
        )

    def _contest(
        self, folder: SweepFolder, state: SweepState, winner: Trial, champion: Version | None
    ) -> Contest:
        from orchestrator.retraining.scoring import compare_on_cluster

        folders, params = {CHALLENGER: folder.model(winner.id)}, winner.params | self._held_out(champion)
        folders |= {CHAMPION: self._download(champion) / WEIGHTS} if champion else {}
        self._terminal.say(f"Scoring the {' and the '.join(folders)} on the held-out data")
        comparison = compare_on_cluster(
            self._loaded, self._inputs, winner, params, folders, self._terminal, self._signals
        )
        notes = []
        if champion and self._test_fraction and not champion.value("test_fraction"):
            notes.append("the champion may have trained on these rows, so its score may be too good")
        facts = {
            "data_fingerprint": state.inputs["data"],
            "base_model_fingerprint": state.inputs["base model"],
            "test_fraction": self._test_fraction,
        }
        return Contest(comparison, notes, facts)

    def _download(self, champion: Version) -> Path:
        try:
            return self._registry.download(champion)
        except CannotDownload as error:
            raise CannotScore(CHAMPION, f"{error}. If its files are lost for good, roll back") from None

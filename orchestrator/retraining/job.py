"""Runs `retrain` once. Each step can be repeated, so the next run finishes what a killed one began."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.secrets import with_masks_of
from orchestrator.ledger.event_log import config_as_stored, read_state
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import FINGERPRINT_FORMAT, Inputs
from orchestrator.report.terminal import Terminal
from orchestrator.retraining.decision import CHALLENGER, CHAMPION, CannotScore, Result
from orchestrator.retraining.held_out import held_out
from orchestrator.retraining.promotion import Contest, challenge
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
from orchestrator.tracking.models.packaging import WEIGHTS
from orchestrator.tracking.models.registry import CannotDownload, Registry, Version
from trials.errors import InputError, SettingError

FailureKind = Literal["interrupted", "no model", "failure"] | None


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
                self._inputs.splits(sample | held_out(self._test_fraction, champion))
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
                contest = partial(self._timed_contest, run.folder, state, winner)
                is_promoted, reason, comparison = challenge(
                    self._loaded, self._registry, run.folder, winner, state.goal, contest
                )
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

    def _value(self, version: Version, name: str) -> Any:
        """Returns a stored value in today's paths."""
        return move_since(version.tags.get("retrain.sweep"), self._loaded)(version.value(name))

    def _timed_contest(
        self, folder: SweepFolder, state: SweepState, winner: Trial, champion: Version | None
    ) -> Contest:
        self._signals.deadline = self._budget.deadline_to_compare(self._signals.deadline, time.monotonic())
        return self._contest(folder, state, winner, champion)

    def _contest(
        self, folder: SweepFolder, state: SweepState, winner: Trial, champion: Version | None
    ) -> Contest:
        from orchestrator.retraining.scoring import compare_on_cluster

        folders, params = (
            {CHALLENGER: folder.model(winner.id)},
            winner.params | held_out(self._test_fraction, champion),
        )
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

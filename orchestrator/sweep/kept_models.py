"""Decides on the jobs that follow training: the merges of the kept adapters, and the winner's check."""

from collections import Counter
from collections.abc import Callable

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.uris import redact_text
from orchestrator.ledger.events import TrialReset
from orchestrator.ledger.state import Attempt, SweepState, Trial
from trials.records import SWEEP_FAULTS, Caveat, Ended, Notice, Record, Tested
from trials.spec import Job


class KeptModels:
    def __init__(
        self,
        loaded: LoadedConfig,
        state: SweepState,
        artifacts: ArtifactStore,
        write: Callable[[Trial, Record], object],
        stop: Callable[[str, str], None],
    ) -> None:
        """`write` puts a trial's record in the ledger, and `stop` takes the sweep's status and its reason."""
        self._loaded = loaded
        self._config = loaded.config
        self._state = state
        self._artifacts = artifacts
        self._write = write
        self._stop = stop
        self._restarts: Counter[tuple[str, Job]] = Counter()  # by trial
        self._merged: set[str] = set()  # or given up. A merge that a resume repeats finds nothing to do.
        self._rejections = 0

    def next_reset(self) -> TrialReset | None:
        """Finds a reused trial that must be trained again, as it wins without a model or with a false one."""
        rejected = (each for each in self._state.trials.values() if each.reused_from and each.is_rejected)
        trial = next(rejected, None) or self._state.winner()
        if trial is None or not (trial.lacks_model or trial.is_rejected):
            return None
        self._artifacts.discard_model(trial.id)
        self._merged.discard(trial.id)
        cause = "has failed its check" if trial.is_rejected else "was not kept"
        return TrialReset(trial.id, f"it is trained again, because the model of {trial.reused_from} {cause}")

    def next_attempt(self) -> Attempt | None:
        """Merges and checks the winner, then merges the others. Each may need the host's memory to itself."""
        if (winner := self._state.winner()) is None:
            return None
        if winner.test_metrics is None:
            return Attempt(winner, "merge" if self._needs_merge(winner) else "test")
        return next((Attempt(each, "merge") for each in self._unmerged()), None)

    def leave_as_they_are(self, reason: str) -> bool:
        """Gives up the jobs that are left, and returns True, if the winner's folder can be used without."""
        if (winner := self._state.winner()) is None:
            return True
        if winner.lacks_model or self._needs_merge(winner):
            return False
        if winner.test_metrics is None and any(each.is_rejected for each in self._state.trials.values()):
            return False
        for trial in self._unmerged():
            self._keep_adapter(trial, reason)
        return True

    def on_end(self, attempt: Attempt, ended: Ended, is_stopping: bool) -> None:
        end = self._end_merge if attempt.job == "merge" else self._end_test
        end(attempt.trial, ended, is_stopping)

    def _unmerged(self) -> list[Trial]:
        kept = self._artifacts.kept(self._state)
        return [each for each in self._state.ranking() if each.id in kept and self._needs_merge(each)]

    def _needs_merge(self, trial: Trial) -> bool:
        # A trial that was checked as an earlier winner is merged.
        if self._loaded.catalog.custom_trainer or trial.id in self._merged or trial.test_metrics is not None:
            return False
        return bool(self._loaded.settings(trial.params).get("model.lora"))

    def _end_merge(self, trial: Trial, ended: Ended, is_stopping: bool) -> None:
        if trial.is_rejected:
            self._reject(trial)
        elif ended.outcome == "completed":
            self._merged.add(trial.id)
        elif is_stopping or self._may_restart(trial, "merge", ended):
            return
        elif trial is self._state.winner() or ended.fault in SWEEP_FAULTS:
            # Its adapter stays, so a resume can merge it once the cause is gone.
            self._stop("interrupted", redact_text(f"trial {trial.id} could not be merged: {ended.reason}"))
        else:
            self._keep_adapter(trial, ended.reason)

    def _keep_adapter(self, trial: Trial, reason: str | None) -> None:
        self._merged.add(trial.id)
        self._write(trial, Caveat(f"it could not be merged, so only its adapter is kept: {reason}"))

    def _reject(self, trial: Trial) -> None:
        """Lets the next in rank take the trial's place, if its model was kept."""
        if trial.reused_from:  # It is trained again.
            return
        self._artifacts.clean_up(trial, self._state)
        self._rejections += 1
        winner = self._state.winner()
        may_lack_model = self._rejections >= self._config.keep_models
        if winner is None or (may_lack_model and winner.test_metrics is None and not winner.reused_from):
            self._stop("failed", f"trial {trial.id} is no winner: {trial.reason}")

    def _may_restart(self, trial: Trial, job: Job, ended: Ended) -> bool:
        self._restarts[trial.id, job] += 1
        is_left = self._restarts[trial.id, job] <= self._config.recovery.max_restarts
        if may_restart := is_left and ended.fault not in (None, "setup"):
            self._write(trial, Notice(f"its {job} job is restarted: {ended.reason}"))
        return may_restart

    def _end_test(self, trial: Trial, ended: Ended, is_stopping: bool) -> None:
        if trial.is_rejected:
            self._reject(trial)
            return
        self._artifacts.clean_up(trial, self._state)
        if trial.test_metrics is not None or is_stopping or self._may_restart(trial, "test", ended):
            return
        if ended.fault in SWEEP_FAULTS:
            self._stop("interrupted", ended.reason or "")
            return
        if ended.fault:
            self._write(trial, Caveat(f"its saved model could not be checked or tested: {ended.reason}"))
        elif ended.outcome != "completed":
            self._write(trial, Notice(f"it could not be scored on the test split: {ended.reason}"))
        self._write(trial, Tested({}))

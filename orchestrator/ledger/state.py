"""Folds the ledger's events into the state of a sweep and its trials."""

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.ledger import events
from orchestrator.ledger.moves import Move, Place
from trials.records import (
    Caveat,
    DeviceUsed,
    Evaluated,
    Outcome,
    Progress,
    Rejected,
    Started,
    Stored,
    Tested,
    Unread,
)
from trials.spec import Goal, Job

RANKED_OUTCOMES = ("completed", "stopped_early")
# These, like an interruption, may be written long after the driver was killed.
_UNTIMED = (
    events.SweepStarted,
    events.SweepEnded,
    events.SweepLinked,
    events.TrialLinked,
    events.MlflowMoved,
)


@dataclass
class Trial:
    id: str
    params: dict[str, Any]
    run_id: str | None = None
    outcome: Outcome | None = None
    reason: str | None = None
    score: float | None = None
    batch_size: int | None = None
    settled_batch_size: int | None = None
    oom_count: int = 0
    optimizer_steps: int = 0
    examples_seen: int = 0
    fraction_done: float = 0
    train_loss: float = math.nan  # the latest that was logged
    exactness: str | None = None
    was_split: bool = False
    was_rescued: bool = False  # by activation checkpointing
    is_running: bool = False
    tier: int = 0
    restarts: int = 0
    max_micro_batch: int | None = None
    shrinks: int = 0  # how often it has started over at another batch size
    test_metrics: dict[str, float] | None = None  # None until it has been tested
    repeat_of: str | None = None  # the finalist that it reruns with another seed
    reused_from: str | None = None  # NAME/STAMP/TRIAL of the earlier sweep's trial whose result this is
    lacks_model: bool = False  # It is reused without its weights, and must be trained again to win.
    earlier: "Trial | None" = field(default=None, repr=False)  # It was this reused trial before a reset.
    repeats: list["Trial"] = field(default_factory=list, repr=False)
    last_score: float | None = None
    holds_best: bool = False  # the adapter that got `score` is only in its worker's memory
    stored_score: float | None = None  # of the saved weights, while it holds better ones
    rounds: int = 0  # of population-based training, that it has finished
    is_mutated: bool = False
    is_rejected: bool = False  # its saved model did not give its score
    caveats: list[str] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)  # the settings that it never read, with advice
    codes: list[str] = field(default_factory=list)  # the hashes of the code that it has trained with
    device_seconds: float | None = None  # None until it has run, and if an earlier release ran it
    needed_gpu_share: float | None = None

    def end_attempt(self) -> None:
        """Takes back a score whose adapter was lost with the worker, so the record fits the saved model."""
        if self.holds_best:
            self.score, self.holds_best = self.stored_score, False
        self.is_running = False

    def reset(self) -> None:
        """Forgets all that an earlier sweep's training has given it."""
        fresh = Trial(self.id, self.params, self.run_id, repeats=self.repeats, earlier=replace(self))
        vars(self).update(vars(fresh), tier=self.tier, device_seconds=self.device_seconds)

    @property
    def is_retrained(self) -> bool:
        """Returns whether it is trained again for its model. No scheduler or limit stops it then."""
        return self.earlier is not None

    @property
    def is_unverified(self) -> bool:
        """Returns whether its batches were split with no proof that this leaves the loss unchanged."""
        return self.exactness == "unverified" and self.was_split

    @property
    def is_finished(self) -> bool:
        return self.outcome not in (None, "interrupted")

    @property
    def seed_scores(self) -> list[float]:
        """Returns its own score and those of its reruns that went to their end."""
        trusted = (each for each in self.repeats if self.is_unverified or not each.is_unverified)
        reruns = (each.score for each in trusted if each.outcome == "completed")
        return [score for score in (self.score, *reruns) if score is not None]

    @property
    def diverged_seeds(self) -> int:
        return sum(each.outcome == "diverged" for each in self.repeats)

    @property
    def mean_score(self) -> float | None:
        return statistics.fmean(self.seed_scores) if len(self.seed_scores) > 1 else None


@dataclass(frozen=True)
class Attempt:
    """Names one run of a trial's job, in a fresh process."""

    trial: Trial
    job: Job


@dataclass
class SweepState:
    config: dict[str, Any] = field(default_factory=dict)  # resolved, as of the latest start
    written: dict[str, Any] = field(default_factory=dict)  # the variables and relative paths behind it
    config_folder: str = ""
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints of the data, base model and code
    fingerprint_format: int = 1
    codes: list[str] = field(default_factory=list)  # each hash of the code that a start has had
    status: str = "running"
    reason: str | None = None
    trials: dict[str, Trial] = field(default_factory=dict)
    experiment_id: str | None = None
    run_id: str | None = None
    first_settings: list[dict[str, Any]] = field(default_factory=list)  # some may lack swept keys
    evidence: dict[str, Any] = field(default_factory=dict)
    validation_rows: int | None = None
    seconds: float = 0  # of running, over all starts
    round: int = 1  # of population-based training
    sampled_count: int = 0  # of the trials that count towards `search.max_trials`
    trials_without_gain: int = 0  # that have finished since the best one, reruns aside
    _best: tuple[bool, float] | None = None
    _last_time: float = 0

    @property
    def goal(self) -> Goal:
        return self.config["metric"]["goal"]

    @property
    def device_seconds(self) -> float | None:
        """Returns the sum over the trials, or None if an earlier release has run one without counting."""
        trials = list(self.trials.values())
        if any(each.is_finished and each.optimizer_steps and each.device_seconds is None for each in trials):
            return None
        return round(sum(each.device_seconds or 0 for each in trials), 3)

    @property
    def is_winner_unchecked(self) -> bool:
        """Returns whether the time budget has ended the sweep before its winner's check."""
        winner = self.winner()
        return self.status == "completed" and winner is not None and winner.test_metrics is None

    def by_own_score(self) -> list[Trial]:
        """Returns the trials that can win, best first and unverified last. The earlier trial wins a tie."""
        searched = (trial for trial in list(self.trials.values()) if trial.repeat_of is None)
        able = (trial for trial in searched if trial.outcome in RANKED_OUTCOMES and trial.score is not None)
        return sorted(able, key=lambda trial: (trial.is_unverified, self.sort_key(trial.score)))

    def finalists(self) -> list[Trial]:
        """Returns the best completed trials. A stopped trial's score would not compare with its reruns'."""
        count = self.config["search"]["finalists"]
        return [each for each in self.by_own_score() if each.outcome == "completed"][:count] if count else []

    def ranking(self) -> list[Trial]:
        """Ranks the finalists by their mean once all are rerun, and then the others by their own score."""
        ranked, finalists = self.by_own_score(), self.finalists()
        if not all(trial.repeats and all(each.is_finished for each in trial.repeats) for trial in finalists):
            return ranked
        finalists.sort(
            key=lambda each: (each.diverged_seeds, each.mean_score is None, self.sort_key(each.mean_score))
        )
        ahead = {trial.id for trial in finalists}
        others = [trial for trial in ranked if trial.id not in ahead]
        return sorted(finalists + others, key=lambda trial: trial.is_unverified)

    def sort_key(self, score: float | None) -> float:
        return -(score or 0) if self.goal == "maximize" else score or 0

    def winner(self) -> Trial | None:
        """Returns the first in rank. A sweep that has failed has no winner, whatever its scores."""
        return None if self.status == "failed" else next(iter(self.ranking()), None)

    def move_to(self, place: Place) -> None:
        """Puts its paths where they are for a project that lies at this place."""
        if move := Move(Place.of(self), place):
            self.config, self.written = move(self.config), move(self.written)
            self.first_settings, self.evidence = move(self.first_settings), move(self.evidence)
            for trial in self.trials.values():
                trial.params = move(trial.params)
        self.config_folder = place.config_folder

    def apply(self, event: events.Event) -> None:
        is_interruption = isinstance(event, events.TrialEnded) and event.outcome == "interrupted"
        if self.config and self.status == "running" and not (isinstance(event, _UNTIMED) or is_interruption):
            self.seconds += max(0, event.time - self._last_time)
        self._last_time = event.time
        match event:
            case events.RoundStarted():
                self.round = event.round
            case events.SweepStarted():
                self.move_to(Place.of(event))
                self.first_settings, self.validation_rows = event.first_settings, event.validation_rows
                self.config, self.written, self.inputs = event.config, event.written, event.inputs
                self.fingerprint_format, self.evidence = event.fingerprint_format, event.evidence
                self.status, self.reason = "running", None
                self.seconds += event.startup_seconds
                self._add_code(self.codes)
                for trial in self.trials.values():
                    trial.end_attempt()
            case events.SweepEnded():
                self.status, self.reason = event.status, event.reason
            case events.SweepLinked():
                self.experiment_id, self.run_id = event.experiment_id, event.run_id
            case events.MlflowMoved():
                self.config["mlflow"] = event.mlflow
            case events.TrialCreated():
                trial = self.trials[event.trial] = Trial(event.trial, event.params, repeat_of=event.repeat_of)
                if event.reused_from is not None:
                    trial.reused_from, trial.lacks_model = event.reused_from, event.lacks_model
                    trial.device_seconds = 0
                if trial.repeat_of is not None:
                    self.trials[trial.repeat_of].repeats.append(trial)
                elif trial.reused_from is None:
                    self.sampled_count += 1
            case events.TrialEvent():
                _apply_to_trial(self.trials[event.trial], event, self.config["resources"]["workers"])
                if isinstance(event, events.TrialLaunched):
                    self._add_code(self.trials[event.trial].codes)
                elif isinstance(event, events.TrialEnded):
                    self._count_gain(self.trials[event.trial])

    def _count_gain(self, trial: Trial) -> None:
        """Counts from the first score on, so that early failures do not end a search without a model."""
        if not trial.is_finished or trial.repeat_of is not None or trial.is_retrained:
            return
        can_win = trial.outcome in RANKED_OUTCOMES and trial.score is not None
        key = trial.is_unverified, self.sort_key(trial.score)
        if can_win and (self._best is None or key < self._best):
            self._best, self.trials_without_gain = key, 0
        elif self._best is not None and trial.reused_from is None:
            self.trials_without_gain += 1

    def _add_code(self, codes: list[str]) -> None:
        if (code := self.inputs.get("code")) and code not in codes:
            codes.append(code)


def _apply_to_trial(trial: Trial, event: events.TrialEvent, workers: int) -> None:
    match event:
        case events.TrialLinked():
            trial.run_id = event.run_id
        case events.TrialLaunched():
            trial.outcome, trial.reason, trial.is_running = None, None, True
        case events.Reported(record=Started() as started):
            if trial.batch_size not in (None, started.batch_size):
                trial.shrinks, trial.score = trial.shrinks + 1, None
            trial.batch_size = started.batch_size
        case events.Reported(record=Progress() as progress):
            trial.examples_seen, trial.optimizer_steps = progress.examples_seen, progress.optimizer_steps
            trial.fraction_done, trial.oom_count = progress.fraction_done, progress.oom_count
            trial.train_loss = progress.metrics.get("train_loss", trial.train_loss)
            if progress.settled_batch_size is not None:  # a restarted trial has none until it has probed
                trial.settled_batch_size, trial.exactness = progress.settled_batch_size, progress.exactness
                # An earlier release's records lack `was_split`, and only their sizes tell.
                is_short = 0 < progress.settled_batch_size * workers < (trial.batch_size or 0)
                trial.was_split = progress.was_split or is_short
                trial.was_rescued = progress.was_rescued
        case events.Reported(record=Evaluated() as evaluated):
            trial.stored_score = trial.stored_score if trial.holds_best else trial.score
            trial.score, trial.last_score = evaluated.best, evaluated.score
            trial.holds_best = evaluated.is_held
        case events.Reported(record=Stored()):
            trial.holds_best = False
        case events.Reported(record=DeviceUsed() as used):
            total = DeviceUsed(trial.device_seconds or 0, trial.needed_gpu_share) + used
            trial.device_seconds, trial.needed_gpu_share = round(total.seconds, 3), total.needed_share
        case events.Reported(record=Tested() as tested):
            trial.test_metrics = tested.metrics
        case events.Reported(record=Caveat() as caveat) if caveat.text not in trial.caveats:
            trial.caveats.append(caveat.text)
        case events.Reported(record=Rejected() as rejected):
            trial.outcome, trial.reason, trial.is_rejected = "failed", rejected.reason, True
        case events.Reported(record=Unread() as unread):
            trial.unread = unread.advice
        case events.TrialPaused():
            trial.rounds, trial.is_running = event.rounds, False
        case events.TrialMutated():
            trial.params, trial.is_mutated = event.params, True
            trial.score = trial.batch_size = None
        case events.TrialRequeued():
            trial.tier, trial.restarts = event.tier, event.restarts
            trial.max_micro_batch = event.max_micro_batch
            trial.end_attempt()
        case events.TrialReset():
            trial.reset()
        case events.TrialEnded():
            trial.outcome, trial.reason = event.outcome, event.reason
            trial.end_attempt()

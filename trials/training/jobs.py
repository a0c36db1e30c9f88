"""Runs a worker's jobs: training a trial, and checking and scoring a saved model."""

import gc
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trials.batching import BatchCollapsed, CannotSplit
from trials.batching.memory import oom
from trials.batching.memory.share import SHARE, ShareOutgrown
from trials.errors import InputError
from trials.records import Caveat, Ended, Notice, Progress, Record, Rejected, Scored, Started, Unread
from trials.spec import RankInfo, TrialSpec
from trials.tasks import is_script
from trials.tasks.models.hub_kernels import asks_for_kernels, default_use_kernels
from trials.training.callbacks.best_model import receive_model, saved_score
from trials.training.callbacks.checkpoint import (
    Checkpoint,
    Checkpointer,
    TrialPaused,
    newest_checkpoint,
    numpy_numbers_allowed,
)
from trials.training.callbacks.dry_run import DryRunCallback, DryRunOver
from trials.training.callbacks.reporter import Counters, Reporter, Send
from trials.training.callbacks.run_metadata import main_arguments, run_metadata
from trials.training.callbacks.tensorboard import TensorBoardLogger
from trials.training.callbacks.usage import UsageReporter
from trials.training.outcomes import outcome_of_error, outgrown, print_traceback
from trials.training.random_data import may_draw_at_random
from trials.training.saving.room import lacks_room, on_host
from trials.training.scoring.custom import score_custom
from trials.training.script.running import Script
from trials.training.setup.access_tracking import TrackedSettings
from trials.training.setup.components import components_for, with_batch_size
from trials.training.setup.trainer import build_trainer
from trials.training.setup.unread_settings import unread_settings
from trials.training.winner_check import check_and_test


def train(
    spec: TrialSpec,
    send: Send,
    is_interrupted: Callable[[], bool] = bool,
    rank_info: RankInfo | None = None,
    is_dry_run: bool = False,
    share: Callable[[], float | None] = lambda: None,
) -> Ended:
    training = _Training(spec, send, is_interrupted, rank_info, is_dry_run, share)
    with default_use_kernels(asks_for_kernels(spec.settings)):
        while (ended := training.attempt()) is None:
            gc.collect()  # The last model and optimizer must be freed before the next are built.
    return ended


def test(spec: TrialSpec, send: Send) -> Ended:
    """Reloads the winner, checks it against its validation results, and scores it on any test split."""
    try:
        if not receive_model(spec):
            send(Rejected(reason := f"the trial's model is missing from {spec.model_dir}"))
            return Ended("failed", reason)
        with default_use_kernels(asks_for_kernels(spec.settings)):
            check_and_test(spec, send)
    except (Exception, SystemExit) as error:
        print_traceback()
        return outcome_of_error(error, spec)
    return Ended("completed")


def score(spec: TrialSpec, send: Send) -> Ended:
    """Scores the folder `model.name`. A built-in task does so example by example, to compare in pairs."""
    from trials.scoring.per_example import per_example_stats

    try:
        if spec.splits is None:
            score_custom(spec, send)
        else:
            is_too_large = lacks_room(spec, Path(spec.settings["model.name"]))
            send(Scored(per_example_stats(on_host(spec) if is_too_large else spec)))
    except (Exception, SystemExit) as error:
        print_traceback()
        return outcome_of_error(error, spec)
    return Ended("completed")


class _StartOver(Exception):
    pass


class _Training:
    def __init__(
        self,
        spec: TrialSpec,
        send: Send,
        is_interrupted: Callable[[], bool],
        rank_info: RankInfo | None,
        is_dry_run: bool,
        share: Callable[[], float | None],
    ):
        self._share = share
        self._reports_usage = spec.gpus == 1 and spec.workers == 1
        self._is_dry_run = is_dry_run
        self._spec = spec
        self._rank_info = rank_info
        self._is_first_rank = rank_info is None or rank_info.rank == 0
        self._send_to_head = send
        self._is_disconnected = False
        self._is_interrupted = is_interrupted
        self._team: Any = None
        self._settings: TrackedSettings | None = None
        self._script: Script | None = None
        self._tensorboard: TensorBoardLogger | None = None
        self._shrunk_to: int | None = None
        self._earlier_ooms = 0
        self._trained_weights: Callable[[], Any] = lambda: None

    def attempt(self) -> Ended | None:
        """Returns how the trial ended, or None if it is to start over, as with a smaller batch."""
        try:
            ended = self._attempt()
            if ended is None and self._script is not None:
                self._script.free()
            return ended
        finally:
            if self._script is not None:
                self._script.close()
            if self._tensorboard is not None:
                self._tensorboard.close()
                self._tensorboard = None

    def _attempt(self) -> Ended | None:
        spec = self._spec
        trainer: Any = None
        try:
            trainer, checkpoint = self._prepare()
            folder = str(spec.checkpoint_dirs[checkpoint.slot]) if checkpoint else None
            with numpy_numbers_allowed():
                (self._script or trainer).train(resume_from_checkpoint=folder)
            if self._is_first_rank and (unread := self._unread(trainer, checkpoint is not None)).advice:
                self._send(unread)
            ended = Ended("completed")
        except DryRunOver:
            ended = Ended("completed")
        except TrialPaused:
            ended = Ended("interrupted")
        except _StartOver:
            return None
        except ShareOutgrown:
            return outgrown()
        except (Exception, SystemExit) as error:
            if self._is_disconnected:
                raise
            if SHARE.may_have_caused(error):
                return outgrown()
            if isinstance(error, CannotSplit) and spec.memory.on_oom == "shrink":
                self._shrink(error, trainer)
                return None
            print_traceback()
            if trainer is None and oom.classify(error) is oom.ErrorKind.OUT_OF_MEMORY:
                ooms = self._earlier_ooms + 1
                metrics: dict[str, float] = {"settled_batch_size": 0, "oom_count": ooms}
                self._send(Progress(0, 0, 0, 0, ooms, "unverified", metrics))
                error = BatchCollapsed(0, spec.memory.min_batch_size, None, str(error))
            ended = outcome_of_error(error, spec)
        if trainer is not None:
            # After a failure the device may not answer, so its memory is not asked for.
            trainer.reporter.report(None if ended.outcome == "failed" else {})
        return ended

    def _unread(self, trainer: Any, is_resumed: bool) -> Unread:
        if self._script is not None:
            return self._script.unread(is_resumed)
        if self._settings is not None:
            return unread_settings(self._settings, self._spec, trainer.args, is_resumed)
        return Unread({}, [])

    def _send(self, record: Record) -> None:
        if not self._is_first_rank:
            return
        if self._tensorboard is not None:
            self._tensorboard.write(record)
        try:
            self._send_to_head(record)
        except SystemExit:  # The head node has disconnected. This is not the script's own sys.exit.
            self._is_disconnected = True
            raise

    def _prepare(self) -> tuple[Any, Checkpoint | None]:
        send = self._send
        if self._reports_usage:
            SHARE.start(self._share() or 1.0, self._spec.memory.limit_bytes)
        if self._rank_info is not None and self._team is None:
            from trials.training.rendezvous import join_team

            self._team = join_team(self._spec, self._rank_info)
        checkpoint = None if self._shrunk_to else newest_checkpoint(self._spec, send)
        shrunk_to = checkpoint.shrunk_to if checkpoint else self._shrunk_to
        spec = with_batch_size(self._spec, shrunk_to)
        trainer, notices = self._build(spec, checkpoint, shrunk_to)
        trainer.is_dry_run = self._is_dry_run
        self._check_fresh_weights(trainer)
        if checkpoint is not None and spec.has_lost_share and spec.splits is None:
            self._check_resumes_exactly(trainer)
        batch_size, facts = trainer.args.per_device_train_batch_size, run_metadata(spec, trainer)
        fingerprint = facts["data_fingerprint"]
        start = checkpoint or Checkpoint(fingerprint, shrunk_to, Counters(0, self._earlier_ooms))
        if start.data_fingerprint != fingerprint:
            raise InputError("the script's data has changed since the trial's checkpoint. Start a new sweep")
        best = saved_score(spec, batch_size) if self._is_first_rank else None
        saves = self._is_first_rank and not self._is_dry_run
        trainer.reporter = Reporter(trainer, spec, send, saves, start.tally, best)
        trainer.add_callback(trainer.reporter)
        if self._reports_usage:
            trainer.add_callback(UsageReporter(trainer, send, self._share))
        if self._is_first_rank and self._is_dry_run:
            trainer.add_callback(DryRunCallback(trainer.reporter, send))
        elif saves:
            trainer.add_callback(Checkpointer(trainer, spec, send, self._is_interrupted, start))
            if spec.tensorboard:
                self._tensorboard = TensorBoardLogger(spec, start.tally.examples_seen)
        if checkpoint is not None:
            trainer.resume_position = checkpoint.epoch, checkpoint.steps_into_epoch
            trainer.args.eval_on_start = False
            send(Notice(f"it goes on from its checkpoint at step {checkpoint.step}"))
        for notice in notices:
            send(Notice(notice))
        send(Started(batch_size, trainer.args.seed, facts, arguments=main_arguments(trainer.args)))
        return trainer, checkpoint

    def _build(
        self, spec: TrialSpec, checkpoint: Checkpoint | None, shrunk_to: int | None
    ) -> tuple[Any, list[str]]:
        """Returns the Trainer, and the notices about how it was made."""
        if is_script(spec.task):
            script = self._script = Script(spec, self._team)
            trainer = script.start()
            script.prepare_training(keeps_logs=self._is_first_rank and not self._is_dry_run)
            return trainer, script.notices
        resumed_from = spec.checkpoint_dirs[checkpoint.slot] if checkpoint else None
        components = components_for(spec, for_test=False, resumed_from=resumed_from)
        self._settings = components.settings
        return build_trainer(spec, components, shrunk_to, self._team), components.notices

    def _check_resumes_exactly(self, trainer: Any) -> None:
        """Gives up the checkpoints if they would let the sharing of a GPU change the result."""
        if not may_draw_at_random(trainer):
            return
        if self._spec.pause_at_epoch is not None or self._spec.is_mutated:  # They hold the earlier rounds.
            self._send(
                Caveat("it lost its share of a GPU, and its data may have had other random draws since")
            )
            return
        self._send(Notice("its data may draw at random, so it starts over in order to get the same draws"))
        for folder in self._spec.checkpoint_dirs:
            self._spec.storage.discard(folder)
        raise _StartOver

    def _check_fresh_weights(self, trainer: Any) -> None:
        earlier = self._trained_weights()
        if any(each is earlier for each in trainer.model.parameters()):
            raise InputError(
                f"{self._spec.task} returned the same model again, so the smaller batch cannot start from "
                "fresh weights. Make the model inside that function"
            )

    def _shrink(self, error: CannotSplit, trainer: Any) -> None:
        self._shrunk_to, self._earlier_ooms = error.rows_that_fit, trainer.reporter.counters.oom_count
        self._trained_weights = weakref.ref(next(p for p in trainer.model.parameters() if p.requires_grad))
        text = f"a batch of {error.batch_size} does not fit, so it starts over with {self._shrunk_to}"
        self._send(Notice(text))
        if self._is_first_rank:
            for folder in (*self._spec.checkpoint_dirs, self._spec.model_dir):
                self._spec.storage.discard(folder)

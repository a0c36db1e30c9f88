"""The two jobs of a worker: training a trial, and scoring the winner on the test split."""

import gc
import traceback
from collections.abc import Callable
from typing import Any

from trials.batching import BatchCollapsed, CannotSplit, oom
from trials.errors import InputError
from trials.records import Ended, Notice, Progress, Started, Tested
from trials.running.building import build_trainer
from trials.running.checkpoints import Checkpoint, Checkpointer, Interrupted, newest_checkpoint
from trials.running.endings import ending
from trials.running.facts import gather_facts
from trials.running.parts import Parts, built_in_parts, own_parts
from trials.running.reporting import Reporter, Send, real_metrics
from trials.running.saving import load_weights, saved_score
from trials.spec import Seat, TrialSpec


def train(
    spec: TrialSpec, send: Send, is_interrupted: Callable[[], bool] = bool, seat: Seat | None = None
) -> Ended:
    training = _Training(spec, send, is_interrupted, seat)
    while (ended := training.attempt()) is None:
        gc.collect()  # the last attempt's model and optimizer must be gone before the next are built
    return ended


def test(spec: TrialSpec, send: Send) -> Ended:
    try:
        spec.storage.receive(spec.model_dir)
        parts = _parts(spec, for_test=True)
        if parts.test_dataset is not None:
            trainer = build_trainer(spec, parts)
            if spec.splits is None:
                load_weights(trainer, spec.model_dir)
            metrics = real_metrics(trainer.evaluate(parts.test_dataset, metric_key_prefix="test"))
            trainer.end()
            send(Tested({name.removeprefix("test_"): value for name, value in metrics.items()}))
    except Exception as error:
        traceback.print_exc()
        return ending(error, spec)
    return Ended("completed")


def _parts(spec: TrialSpec, for_test: bool) -> Parts:
    return own_parts(spec) if spec.splits is None else built_in_parts(spec, for_test)


class _Training:
    def __init__(self, spec: TrialSpec, send: Send, is_interrupted: Callable[[], bool], seat: Seat | None):
        self._spec = spec
        self._seat = seat
        self._is_first_rank = seat is None or seat.rank == 0
        self._send: Send = send if self._is_first_rank else lambda record: None
        self._is_interrupted = is_interrupted
        self._team: Any = None
        self._shrunk_to: int | None = None
        self._earlier_ooms = 0

    def attempt(self) -> Ended | None:
        """How the trial ended, or None if it is to start over with a smaller batch."""
        spec = self._spec
        trainer: Any = None
        try:
            trainer, checkpoint = self._prepare()
            trainer.train(resume_from_checkpoint=checkpoint and str(spec.checkpoint_dirs[checkpoint.slot]))
            ended = Ended("completed")
        except Interrupted:
            ended = Ended("interrupted")
        except Exception as error:
            if isinstance(error, CannotSplit) and spec.memory.on_oom == "shrink":
                self._shrink(error, trainer.reporter.oom_count)
                return None
            traceback.print_exc()
            if trainer is None and oom.classify(error) is oom.Fault.OUT_OF_MEMORY:
                ooms = self._earlier_ooms + 1
                self._send(
                    Progress(0, 0, 0, 0, ooms, "unverified", {"settled_batch_size": 0, "oom_count": ooms})
                )
                error = BatchCollapsed(0, spec.memory.min_batch_size, None, str(error))
            ended = ending(error, spec)
        if trainer is not None:
            # After a failure the device may not answer, so its memory is not asked for.
            trainer.reporter.report(None if ended.outcome == "failed" else {})
        return ended

    def _prepare(self) -> tuple[Any, Checkpoint | None]:
        spec, send = self._spec, self._send
        if self._seat is not None and self._team is None:
            from trials.running.teams import join_team

            self._team = join_team(spec, self._seat)
        checkpoint = None if self._shrunk_to else newest_checkpoint(spec, send)
        parts = _parts(spec, for_test=False)
        trainer = build_trainer(
            spec, parts, checkpoint.batch_size if checkpoint else self._shrunk_to, self._team
        )
        batch_size, facts = trainer.args.per_device_train_batch_size, gather_facts(spec, trainer)
        start = checkpoint or Checkpoint(1, 0, 0, batch_size, self._earlier_ooms, facts["data_fingerprint"])
        if start.data_fingerprint != facts["data_fingerprint"]:
            raise InputError("the script's data has changed since the trial's checkpoint. Start a new sweep")
        best = saved_score(spec, batch_size) if self._is_first_rank else None
        trainer.reporter = Reporter(
            trainer, spec, send, self._is_first_rank, start.examples_seen, start.oom_count, best
        )
        trainer.add_callback(trainer.reporter)
        if self._is_first_rank:
            trainer.add_callback(Checkpointer(trainer, spec, send, self._is_interrupted, start))
        if checkpoint is not None:
            trainer.args.eval_on_start = False
            send(Notice(f"it goes on from its checkpoint at step {checkpoint.step}"))
        for notice in parts.notices:
            send(Notice(notice))
        send(Started(batch_size, trainer.args.seed, facts))
        return trainer, checkpoint

    def _shrink(self, error: CannotSplit, ooms: int) -> None:
        self._shrunk_to, self._earlier_ooms = error.rows_that_fit, ooms
        self._send(
            Notice(f"a batch of {error.batch_size} does not fit, so it starts over with {self._shrunk_to}")
        )
        if self._is_first_rank:
            for folder in (*self._spec.checkpoint_dirs, self._spec.model_dir):
                self._spec.storage.discard(folder)

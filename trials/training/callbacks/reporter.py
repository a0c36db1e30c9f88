"""Watches a Trainer, and turns what happens into records."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from trials.errors import InputError, suggestion
from trials.records import Evaluated, Measured, Notice, Progress, Record
from trials.spec import TrialSpec
from trials.tasks import is_script
from trials.training.callbacks.best_model import BestModel
from trials.training.callbacks.divergence import Diverged, LossMonitor
from trials.training.callbacks.outbox import Outbox
from trials.training.callbacks.run_metadata import data_sets, device_kind
from trials.training.saving.verification import loss_names

Send = Callable[[Record], None]

# The heartbeat interval is this share of the time so far, within bounds.
HEARTBEAT_SHARE, MIN_HEARTBEAT_SECONDS, MAX_HEARTBEAT_SECONDS = 0.01, 1, 30
_BOOKKEEPING = ("_runtime", "_samples_per_second", "_steps_per_second", "_model_preparation_time")
RESCUED = "too few rows fit without activation checkpointing, so memory.rescue has turned it on"
_NO_METRICS = (
    "Trainer gives no metrics without labels: name their inputs with label_names in the script's "
    "TrainingArguments, or give the model's forward a return_loss=True argument"
)


@dataclass(frozen=True)
class Counters:
    """Holds the counts that a trial carries from one attempt to the next."""

    examples_seen: int = 0
    oom_count: int = 0
    is_approximate: bool = False
    is_unverified: bool = False  # It was split while nothing had shown that to be exact.
    was_split: bool = False
    was_rescued: bool = False


def real_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Returns the metrics that are real numbers, without Trainer's own bookkeeping."""
    found = {}
    for name, each in metrics.items():
        value = each.item() if getattr(each, "ndim", None) == 0 else each
        if isinstance(value, Real) and name != "epoch" and not name.endswith(_BOOKKEEPING):
            found[name] = float(value)
    return found


def check_has_stepped(state: Any) -> None:
    """Trainer only warns of a loader without batches, and the untrained model would get a score."""
    if state.max_steps and not state.global_step:
        raise InputError(
            "the training data gave no batch, so no step was taken. It is empty, or smaller than the "
            "batch size under training.dataloader_drop_last"
        )


class Reporter(TrainerCallback):
    def __init__(
        self, trainer: Any, spec: TrialSpec, send: Send, saves: bool, earlier: Counters, best: float | None
    ) -> None:
        self._trainer = trainer
        self._spec = spec
        self.outbox = Outbox(send)
        self._send = self.outbox.send
        self.best = BestModel(trainer, spec, self.outbox, saves, best)
        self._earlier = earlier
        self.examples_seen = earlier.examples_seen
        sets = data_sets(trainer.train_dataset)
        self._epoch_size = sum(map(len, sets)) if sets and all(map(has_length, sets)) else None
        self._findings: dict[str, Any] = {}
        self._sent_once: set[Record] = set()
        self._has_stepped = self._is_in_step = False
        self._rows_in_step = 0
        self._losses = LossMonitor(has_scaler=trainer.accelerator.scaler is not None)
        self._evaluated_step: int | None = None
        self.added_step: int | None = None  # Only the sweep has asked for the evaluation at this step.
        # Outside scripts, early stopping and plateau schedules count on the evaluation after an epoch.
        self._counts_epoch_ends = not is_script(spec.task)
        has_strategy = trainer.args.eval_strategy != "no" or "eval_strategy" in spec.settings["training"]
        self._evaluates_every_epoch = spec.evaluate_every_epoch or (is_script(spec.task) and not has_strategy)
        self._reported_sizes: tuple[int | None, int] | None = None
        self._began = self._reported_at = time.monotonic()
        self._timed_from: tuple[float, int] | None = None  # the time, and the examples seen by then
        self._predicted_at = self._began  # when the latest batch of an evaluation ended
        self._loops: list[tuple[float, int]] = []  # the seconds and examples of each set being evaluated

    @property
    def counters(self) -> Counters:
        trainer, earlier = self._trainer, self._earlier
        is_approximate = earlier.is_approximate or trainer.exactness == "approximate"
        is_split = self._is_split()
        # A later attempt's check vouches for the earlier steps too.
        is_unverified = trainer.exactness != "exact" and (
            earlier.is_unverified or (is_split and trainer.exactness == "unverified")
        )
        ooms, was_split = earlier.oom_count + trainer.oom_count, earlier.was_split or is_split
        was_rescued = earlier.was_rescued or trainer.was_rescued
        return Counters(self.examples_seen, ooms, is_approximate, is_unverified, was_split, was_rescued)

    def _is_split(self) -> bool:
        trainer, args = self._trainer, self._trainer.args
        sizes = (
            (trainer.settled_batch_size, args.per_device_train_batch_size),
            (trainer.settled_eval_batch_size, args.eval_batch_size),
        )
        return any(settled and settled * self._spec.workers < asked for settled, asked in sizes)

    def send_once(self, record: Record) -> None:
        if record not in self._sent_once:
            self._sent_once.add(record)
            self._send(record)

    def notify(self, text: str) -> None:
        self._send(Notice(text))

    def report(self, metrics: dict[str, float] | None = None) -> None:
        """Sends a `Progress`. If `metrics` are given, even empty ones, it adds the sizes and the memory."""
        trainer = self._trainer
        settled, counters = trainer.settled_batch_size, self.counters
        if trainer.was_rescued:
            self.send_once(Notice(RESCUED))
        if metrics is not None:
            sizes = {
                "batch_size": trainer.args.per_device_train_batch_size,
                "settled_batch_size": settled,
                "oom_count": counters.oom_count,
                "peak_memory_mb": trainer.peak_memory_mb,
            }
            metrics = metrics | real_metrics(sizes)
            self._reported_sizes = settled, trainer.oom_count
        if trainer.findings != self._findings and metrics is not None:
            self._findings = trainer.findings
            self._send(Measured(device_kind(trainer.args.device), trainer.findings, trainer.own_verdict))
        steps, all_steps = trainer.state.global_step, max(trainer.state.max_steps, 1)
        self._reported_at = time.monotonic()
        position = self.examples_seen, steps, steps / all_steps
        exactness = "unverified" if counters.is_unverified else trainer.exactness
        exactness = "approximate" if counters.is_approximate else exactness
        history = counters.was_split, counters.was_rescued
        self._send(Progress(*position, settled, counters.oom_count, exactness, metrics or {}, *history))

    def record_batch(self, rows: int, loss: Any) -> None:
        self._rows_in_step = rows
        if self._reported_sizes != (self._trainer.settled_batch_size, self._trainer.oom_count):
            self.report({})
        self._losses.add(self._trainer.state.global_step + 1, loss)

    def catch_up(self) -> None:
        """Finishes what the steps so far have not waited for. Call it before storing anything of them."""
        self.outbox.flush()
        self._losses.check()

    def record_loop(self, began: float, examples: int | None) -> None:
        """Times an evaluation up to its last batch. Trainer's own runtime includes the metrics."""
        if examples and self._predicted_at > began:
            self._loops.append((self._predicted_at - began, examples))

    def record_evaluation(self, metrics: dict[str, float], is_validation: bool) -> None:
        trainer, spec = self._trainer, self._spec
        self.catch_up()
        self._timed_from = None
        loops, self._loops, speed = self._loops, [], {}
        if loops and is_validation:
            seconds, examples = map(sum, zip(*loops, strict=True))
            speed["inference_ms_per_example"] = 1000 * seconds / examples
        self.report(metrics | speed)
        if not is_validation:  # A callback has evaluated other data.
            return
        self._evaluated_step = trainer.state.global_step
        losses = [metrics[name] for name in loss_names(trainer) if name in metrics]
        if losses and not any(map(math.isfinite, losses)):
            raise Diverged(f"the validation loss was {losses[0]} at step {self._evaluated_step}")
        score = metrics.get(f"eval_{spec.metric}")
        if score is None:
            names = [name.removeprefix("eval_") for name in metrics]
            advice = suggestion(spec.metric, names) if names else _NO_METRICS
            raise InputError(f"metric.name: the evaluation gave no {spec.metric}. {advice}")
        self._check_split_dependence()
        is_last = trainer.control.should_training_stop
        is_exact = not (self.counters.is_approximate or self.counters.is_unverified)
        self.best.offer(score, metrics, is_exact, is_last)
        point, size = self._comparison_point(), self._epoch_size
        self._send(Evaluated(score, point, is_last, self.best.score, size, is_held=self.best.is_held))

    def _check_split_dependence(self) -> None:
        names = sorted(self._trainer.split_dependent_metrics)
        sets, metric = self._trainer.eval_dataset, self._spec.metric
        prefixes = ["", *(f"{name}_" for name in sets)] if isinstance(sets, dict) else [""]
        if any(metric == prefix + name for prefix in prefixes for name in names):
            raise InputError(
                f"metric.name: the Trainer's {metric} depends on how batches are split, so trials cannot be "
                "compared by it. Choose another metric, such as loss or one from compute_metrics"
            )
        if names:
            self.send_once(Notice(f"these metrics depend on how batches were split: {', '.join(names)}"))

    def _comparison_point(self) -> int | None:
        if self._epoch_size is None:
            return self.examples_seen or None
        epochs = float(self._trainer.state.epoch or 0)
        return int(epochs) * self._epoch_size if epochs and epochs.is_integer() else self._rung_just_passed()

    def _rung_just_passed(self) -> int | None:
        """Returns the comparison point inside an epoch that the last step has passed, if any."""
        points = (math.ceil(epochs * (self._epoch_size or 0)) for epochs in self._spec.evaluate_at_epochs)
        before = self.examples_seen - self._rows_in_step
        return max((point for point in points if before < point <= self.examples_seen), default=None)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_in_step = True
        if self._has_stepped:  # The first step's time includes the probes.
            self._timed_from = self._timed_from or (time.monotonic(), self.examples_seen)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.outbox.flush_if_written()
        now = time.monotonic()
        self._has_stepped, self._is_in_step = True, False
        self.examples_seen += self._rows_in_step
        if self._rung_just_passed() is not None:
            ends_epoch = control.should_training_stop or float(state.epoch).is_integer()
            counts = ends_epoch and (args.eval_strategy == "epoch" or self._counts_epoch_ends)
            if not (control.should_evaluate or counts):
                self.added_step = state.global_step
            control.should_evaluate = True
        control.should_log |= control.should_evaluate
        interval = max((now - self._began) * HEARTBEAT_SHARE, MIN_HEARTBEAT_SECONDS)
        if now - self._reported_at > min(interval, MAX_HEARTBEAT_SECONDS) and not self.outbox.is_holding:
            self.report()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.outbox.flush_if_written()
        self.best.note_weights()
        self._predicted_at = time.monotonic()  # The batch's outputs are on the host, so a GPU has caught up.

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_due = control.should_evaluate or control.should_training_stop or self._evaluates_every_epoch
        if is_due and not (control.should_evaluate or self._counts_epoch_ends):
            self.added_step = state.global_step
        control.should_evaluate = is_due and self._evaluated_step != state.global_step
        control.should_log |= control.should_evaluate

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        check_has_stepped(state)
        if self._evaluated_step != state.global_step:  # A stream ended, or a callback stopped the run.
            control.should_training_stop, self.added_step = True, state.global_step
            self._trainer.evaluate()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" not in logs:
            return
        if "learning_rate" in logs and not self._is_in_step:  # A script's own log may have any other loss.
            self._losses.check_mean(logs["loss"])
        metrics = {"train_loss": logs["loss"], "learning_rate": logs.get("learning_rate")}
        # A GPU lags behind the steps, and has caught up only now that Trainer has read the loss.
        if self._timed_from is not None and self.examples_seen > self._timed_from[1]:
            (began, before), self._timed_from = self._timed_from, None
            metrics["examples_per_second"] = (self.examples_seen - before) / (time.monotonic() - began)
        self.report(real_metrics(metrics))

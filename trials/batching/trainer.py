"""Joins the batching core to Trainer."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer
from transformers.utils import logging

from trials.batching.dataloaders import Loaders, with_own_generator
from trials.batching.errors import cannot_share, step_bypassed
from trials.batching.gradients.accumulation import Gradients, Loss
from trials.batching.memory.device import device_memory
from trials.batching.memory.measurements import Measurements, MeasurementTable
from trials.batching.memory.oom_guard import OomGuard
from trials.batching.microbatch.batch import tensors_in
from trials.batching.options import Splitting, check_options, refuse_if_distributed
from trials.batching.patching import replaced
from trials.batching.private_torch import stop_workers
from trials.batching.private_transformers import PrivateTrainerNames, forget_evaluation_loaders
from trials.batching.sizing.optimizer_memory import refuse_if_fused_with_backward
from trials.batching.sizing.size_finder import MicroBatchSizeFinder
from trials.batching.steps.data_parallel import CachedTeamStep, TeamStep
from trials.batching.steps.evaluation import Evaluation, PassSize
from trials.batching.steps.train import Step
from trials.batching.team.group import Team
from trials.batching.team.stats import BatchingStats
from trials.batching.team.trainer_sync import TrainerSync
from trials.units import MB, parse_bytes

logger = logging.get_logger("transformers.auto_batch")

_TrainerLike: Any = Trainer if TYPE_CHECKING else object


class AutoBatchMixin(PrivateTrainerNames, _TrainerLike):
    """Makes any Trainer run each batch in passes that fit: `class Mine(AutoBatchMixin, Seq2SeqTrainer)`.

    Args:
        min_batch_size: `train` raises `BatchCollapsed` if fewer rows than this fit in a pass.
        memory_limit: Bytes, or an amount such as "8GB", that the device may use.
        splitting: "exact" raises `CannotSplit` if a batch must be split and that would change its gradient.
            "always" accepts the change. "never" raises `CannotSplit` whenever a training batch does not fit.
        max_micro_batch: No pass has more rows than this, in probes, training or evaluation.
        team: The processes that share each batch. The batch sizes in `args` are then the whole team's.
        findings: The `findings` of earlier runs with the same model, data, precision, optimizer, device and
            limit. They say where to probe first.
        trust_findings: Take them as they are, and try nothing again that they answer.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__ and cls.__mro__.index(Trainer) < cls.__mro__.index(AutoBatchMixin):
            raise TypeError(f"Put AutoBatchMixin before the Trainer among the bases of {cls.__name__}.")

    def __init__(
        self,
        *args: Any,
        min_batch_size: int = 1,
        memory_limit: int | str | None = None,
        splitting: Splitting = "exact",
        max_micro_batch: int | None = None,
        team: Team | None = None,
        findings: MeasurementTable | None = None,
        trust_findings: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._findings = Measurements(findings, trust_findings)
        self._set_up_batching(min_batch_size, memory_limit, splitting, max_micro_batch, team)

    def _set_up_batching(
        self,
        min_batch_size: int,
        limit: int | str | None,
        splitting: Splitting,
        max_micro_batch: int | None,
        team: Team | None,
    ) -> None:
        check_options(min_batch_size, splitting, max_micro_batch)
        refuse_if_distributed(self)
        args = self.args
        if args.auto_find_batch_size:
            logger.warning("auto_find_batch_size is turned off: it would change the batch, and so the run.")
            args.auto_find_batch_size = False
        if args.dataloader_num_workers > 0:
            args.dataloader_persistent_workers = True
        self.min_batch_size = min_batch_size
        self._splitting = splitting
        limit_bytes = None if limit is None else parse_bytes(limit)
        self._oom_guard = OomGuard(device_memory(args.device, limit_bytes, self._resident_tensors))
        self._loaders = Loaders()
        self._max_rows = max_micro_batch or sys.maxsize
        self._team = team if team is not None and team.size > 1 else None
        self._teamwork = None if self._team is None else TrainerSync(self._team, self, self._own_standing)
        self._evaluation_size = PassSize(self._max_rows, self._findings)
        self._evaluation: Evaluation | None = None
        self._size_finder: MicroBatchSizeFinder | None = None
        self._step: Step | None = None
        self._is_approximate = False

    @property
    def settled_batch_size(self) -> int | None:
        """The rows of a training pass that fit at the data's 99th-percentile length. None until measured."""
        return self._standing().settled_batch_size

    @property
    def settled_eval_batch_size(self) -> int:
        return self._standing().settled_eval_batch_size

    @property
    def oom_count(self) -> int:
        """How often memory has run out, in the probes too."""
        return self._standing().oom_count

    @property
    def peak_memory_mb(self) -> float | None:
        peak = self._standing(with_peak=True).peak_bytes
        return None if peak is None else peak / MB

    @property
    def findings(self) -> MeasurementTable:
        """What this run has itself seen to fit and to fail. See `trials.batching.memory.measurements`."""
        return self._standing().findings

    @property
    def exactness(self) -> str:
        """One of exact, unverified, unsplittable (and never split) and approximate (split all the same)."""
        if self._standing().is_approximate:
            return "approximate"
        return "unverified" if self._size_finder is None else self._size_finder.verdict.exactness

    def _standing(self, with_peak: bool = False) -> BatchingStats:
        shared = None if self._teamwork is None else self._teamwork.standing
        return shared or self._own_standing(with_peak)

    def _own_standing(self, with_peak: bool = True) -> BatchingStats:
        evaluation_share = math.ceil(self.args.eval_batch_size / self._devices)
        return BatchingStats(
            None if self._size_finder is None else self._size_finder.settled,
            min(self._evaluation_size.rows, evaluation_share),
            self._oom_guard.oom_count,
            self._oom_guard.memory.peak_bytes() if with_peak else None,  # CUDA is slow to say
            self._is_approximate,
            self._findings.own,
        )

    @property
    def _devices(self) -> int:
        return 1 if self._team is None else self._team.size

    def _together(self) -> AbstractContextManager[None]:
        return nullcontext() if self._teamwork is None else self._teamwork.together()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._size_finder = self._step = None
        self._findings.own = {}  # memory may have changed since an earlier call
        self._is_approximate = False
        try:
            with self._together(), self._oom_guard.memory.limited():
                return super().train(*args, **kwargs)
        finally:
            self._step = None
            self._stop_workers()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if self._teamwork is not None:
            inputs, num_items_in_batch = self._teamwork.same_batch(inputs, num_items_in_batch)
        size_finder = self._size_finder or self._settle(model, inputs)
        if self._step is None or self._step.number != self.state.global_step:
            self._step = self._new_step(size_finder)
        loss = self._step.add(self._gradients.loss.batch(inputs), num_items_in_batch)
        self._is_approximate |= self._step.was_split and size_finder.verdict.exactness == "unsplittable"
        if self._teamwork is None:
            return loss
        return self._teamwork.add_up(loss, self._gradients, buffers_change=bool(size_finder.running_buffers))

    def floating_point_ops(self, inputs: Any) -> int:
        if self.is_in_train and self._size_finder is None:  # Trainer asks after each training_step
            raise step_bypassed(type(self).__name__)
        return super().floating_point_ops(inputs)

    def _new_step(self, size_finder: MicroBatchSizeFinder) -> Step:
        common = self.state.global_step, self._gradients, self._oom_guard, size_finder
        if self._team is None:
            return Step(*common)
        return (CachedTeamStep if self._gradients.loss.is_cached else TeamStep)(*common, self._team)

    def _settle(self, model: Any, inputs: Any) -> MicroBatchSizeFinder:
        """At the first step, when the model is wrapped and a resumed state has been loaded."""
        refuse_if_fused_with_backward(self.optimizer)
        if self._teamwork is not None:
            self._teamwork.share_weights()
        self._gradients = gradients = Gradients(Loss(self), model, super().training_step)
        bounds = self.min_batch_size, self._splitting, self._max_rows, self._devices
        self._size_finder = size_finder = MicroBatchSizeFinder(
            gradients, self._oom_guard, self._findings, *bounds
        )
        first = gradients.loss.batch(inputs)
        size_finder.check(self.callback_handler.train_dataloader, first)
        if self._teamwork is not None:
            size_finder.verdict = self._teamwork.agree(size_finder.verdict)
            if size_finder.verdict.exactness == "unsplittable" and self._splitting != "always":
                raise cannot_share(size_finder.verdict.evidence)
        size_finder.settle(first)
        if size_finder.verdict.exactness == "unverified":
            logger.warning(f"Splitting is unverified for this run: {size_finder.verdict.evidence}.")
        return size_finder

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.settled_batch_size is not None and ("loss" in logs or "train_loss" in logs):
            logs = {**logs, "settled_batch_size": self.settled_batch_size, "oom_count": self.oom_count}
        super().log(logs, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        exact_only = self._splitting == "exact"
        evaluation = Evaluation(
            Loss(self), self._oom_guard, self._evaluation_size, self._size_finder, exact_only, self._team
        )
        with (
            self._together(),
            self._oom_guard.memory.limited(),
            replaced(self, "_evaluation", evaluation),
            replaced(self, "preprocess_logits_for_metrics", None),
        ):
            if self._teamwork is not None and self._step is None:  # between steps they are equal already
                self._teamwork.share_weights()
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
            self._is_approximate |= evaluation.is_approximate
            if evaluation.mean_loss is not None:
                output.metrics[f"{metric_key_prefix}_loss"] = evaluation.mean_loss
            if self._team is not None:  # metrics may draw at random, and callbacks act on them
                output.metrics.update(self._team.broadcast(output.metrics))
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        stock_step = super().prediction_step
        if self._evaluation is None:
            return stock_step(model, inputs, *args, **kwargs)
        if self._teamwork is not None:
            inputs, _ = self._teamwork.same_batch(inputs)
        return self._evaluation.predict(model, inputs, lambda part: stock_step(model, part, *args, **kwargs))

    def get_train_dataloader(self) -> Any:
        return with_own_generator(super().get_train_dataloader(), self.args.seed)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        make = partial(super().get_eval_dataloader, eval_dataset)
        return self._kept_loader(self.eval_dataset if dataset is None else dataset, make)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._kept_loader(test_dataset, partial(super().get_test_dataloader, test_dataset))

    def _kept_loader(self, dataset: Any, make: Callable[[], Any]) -> Any:
        forget_evaluation_loaders(self)
        if self.args.dataloader_num_workers == 0:
            return make()
        return with_own_generator(self._loaders.get(dataset, make, self.eval_dataset), self.args.seed)

    def end(self) -> None:
        """Also ends the workers of evaluations that ran outside `train`."""
        self._stop_workers()
        self.accelerator.end_training()

    def _stop_workers(self) -> None:
        self._loaders.close()
        stop_workers(self.callback_handler.train_dataloader)

    def _resident_tensors(self) -> Iterator[torch.Tensor]:
        yield from self.model.parameters()
        yield from self.model.buffers()
        if self.optimizer is not None:
            yield from tensors_in(self.optimizer.state)


class AutoBatchTrainer(AutoBatchMixin, Trainer):
    """Trainer, with each batch run in passes that fit. See `AutoBatchMixin`."""

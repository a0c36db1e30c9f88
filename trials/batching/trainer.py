"""Connects the batching core to Trainer."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer
from transformers.utils import logging

from trials.batching.dataloaders import (
    LoadedBatches,
    LoaderCache,
    UnpackingLoader,
    renew_dataset,
    with_examples,
    with_own_generator,
)
from trials.batching.exactness.result import ExactnessResult
from trials.batching.gradients.accumulation import Gradients
from trials.batching.gradients.loss_items import Loss
from trials.batching.memory.device import device_memory
from trials.batching.memory.eval_size import EvalSize
from trials.batching.memory.measurements import Measurements, MeasurementTable
from trials.batching.memory.oom_guard import OomGuard
from trials.batching.microbatch.batch import Batch, tensors_in
from trials.batching.options import Splitting, check_options, refuse_if_distributed
from trials.batching.patching import replaced
from trials.batching.private_transformers import PrivateTrainerNames
from trials.batching.sizing.optimizer_memory import refuse_if_fused_with_backward
from trials.batching.sizing.rescue import Rescue
from trials.batching.sizing.size_finder import MicroBatchSizeFinder
from trials.batching.steps.data_parallel import CachedTeamStep, TeamStep
from trials.batching.steps.evaluation import Evaluation
from trials.batching.steps.train import Step
from trials.batching.team.group import Team
from trials.batching.team.stats import BatchingStats
from trials.batching.team.trainer_sync import TrainerSync
from trials.batching.transfers import copies_in_order
from trials.units import MB

logger = logging.get_logger("transformers.auto_batch")

# The second step is the first that has the optimizer's state.
MEASURED_STEPS = 2

_TrainerLike: Any = Trainer if TYPE_CHECKING else object


class AutoBatchMixin(PrivateTrainerNames, _TrainerLike):
    """Makes a Trainer run each batch in micro-batches that fit: `class Mine(AutoBatchMixin, Seq2SeqTrainer)`.

    If the loss couples the rows of a batch, a subclass keeps splitting exact by defining these hooks:

    - `count_loss_items(inputs)` returns the sum of the weights, for a loss that is a weighted mean.
    - `encode_rows(model, inputs)` returns a tensor, or a tuple of them, with one entry for each row, and
      `loss_from_encodings(model, encodings, inputs)` the batch's loss. Together they enable gradient caching.

    Args:
        min_batch_size: `train` raises `BatchCollapsed` if fewer rows than this fit in a micro-batch.
        memory_limit: Bytes, or an amount such as "8GB", that the device may use.
        splitting: "exact" raises `CannotSplit` if a batch must be split and that would change its gradient.
            "always" accepts the change. "never" raises `CannotSplit` whenever a training batch does not fit.
        rescue: Whether to turn on activation checkpointing before raising `BatchCollapsed` or `CannotSplit`.
        max_micro_batch: The most rows in any micro-batch of probing, training or evaluation.
        team: The processes that share each batch. The batch sizes in `args` are then the whole team's.
        findings: The `findings` of earlier runs with the same model, data, precision, optimizer, device and
            memory limit. They decide which size is probed first.
        trust_findings: Whether to skip every probe that `findings` already answers.
        *args, **kwargs: The arguments of the Trainer.
    """

    # A script's trial must match its plain run. So its loader workers and its evaluation loss are stock's.
    follows_stock = False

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
        rescue: bool = False,
        max_micro_batch: int | None = None,
        team: Team | None = None,
        findings: MeasurementTable | None = None,
        trust_findings: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_options(min_batch_size, splitting, max_micro_batch)
        refuse_if_distributed(self)
        if self.args.auto_find_batch_size:
            logger.warning("auto_find_batch_size is turned off: it would change the batch, and so the run.")
            self.args.auto_find_batch_size = False
        self._restarts_workers = not self.args.dataloader_persistent_workers
        if self.args.dataloader_num_workers > 0 and not self.follows_stock:
            self.args.dataloader_persistent_workers = True
        # One process has nothing to dispatch, and dispatching slices every tensor of a stream's batch.
        self.accelerator.dataloader_config.dispatch_batches = False
        self.accelerator.dataloader_config.non_blocking |= copies_in_order(self.args.device)
        self.min_batch_size = min_batch_size
        self._splitting = splitting
        self._may_rescue = rescue
        self._rescue: Rescue | None = None
        self._max_rows = max_micro_batch or sys.maxsize
        self._memory_measurements = Measurements(findings, trust_findings)
        self._oom_guard = OomGuard(device_memory(self.args.device, memory_limit, self._resident_tensors))
        self._loaders = LoaderCache(self)
        self._team = team if team is not None and team.size > 1 else None
        self._devices = 1 if team is None else team.size
        self._team_sync = None if self._team is None else TrainerSync(self._team, self, self._local_stats)
        self._evaluation_size = EvalSize(self._max_rows, self._memory_measurements)
        self._evaluation: Evaluation | None = None
        self._size_finder: MicroBatchSizeFinder | None = None
        self._batching_step: Step | None = None
        self._split_statuses: frozenset[str] = (
            frozenset()
        )  # These are the verdicts under which batches were split.
        self._was_split_unverified = False
        self._batches_trained = 0
        self._is_resumed = False
        self._loaded_batches = LoadedBatches()
        self._split_dependent: frozenset[str] = frozenset()
        self._last_split_evaluation: tuple[Evaluation, str, set[str]] | None = None
        self.last_batch_size = 0  # This counts the examples of the last training batch.
        self.known_verdict: dict[str, Any] | None = None  # Another run's `own_verdict` stands in for a check.

    @property
    def settled_batch_size(self) -> int | None:
        """Returns the training micro-batch size at the data's 99th-percentile length, once it is measured."""
        return self._batching_stats().settled_batch_size

    @property
    def was_rescued(self) -> bool:
        """Returns whether `rescue` has turned on activation checkpointing in the latest `train`."""
        return self._batching_stats().was_rescued

    @property
    def settled_eval_batch_size(self) -> int:
        """Returns the micro-batch size of evaluation."""
        return self._batching_stats().settled_eval_batch_size

    @property
    def oom_count(self) -> int:
        """Returns the number of out-of-memory errors so far, including those of the probes."""
        return self._batching_stats().oom_count

    @property
    def peak_memory_mb(self) -> float | None:
        """Returns the device's peak memory in MB, or None where it is not measured."""
        peak = self._batching_stats(with_peak=True).peak_bytes
        return None if peak is None else peak / MB

    @property
    def findings(self) -> MeasurementTable:
        """Returns the sizes that this run saw fit and fail, as JSON data for the `findings` argument."""
        return self._batching_stats().findings

    @property
    def exactness(self) -> str:
        """Returns "exact", "unverified", "unsplittable" (never split) or "approximate" (split anyway)."""
        statuses = self._batching_stats().statuses
        if "unsplittable" in statuses:
            return "approximate"
        if "unverified" in statuses or self._size_finder is None:
            return "unverified"
        return self._size_finder.exactness.status

    @property
    def split_dependent_metrics(self) -> frozenset[str]:
        """Returns the names, with no prefix, of the Trainer's own metrics that splitting may have changed."""
        in_training = self._size_finder.gradients.own_metrics.dependent if self._size_finder else set()
        return self._split_dependent | in_training

    @property
    def own_verdict(self) -> dict[str, Any] | None:
        """Returns what this run's check has found, as JSON data."""
        finder = self._size_finder
        is_own = finder and not finder.is_borrowed and finder.samples.batch_size > 1
        return (
            asdict(finder.exactness)
            if finder and is_own and finder.exactness.status != "unverified"
            else None
        )

    def _batching_stats(self, with_peak: bool = False) -> BatchingStats:
        shared = None if self._team_sync is None else self._team_sync.stats
        return shared or self._local_stats(with_peak)

    def _local_stats(self, with_peak: bool = True) -> BatchingStats:
        evaluation_share = math.ceil(self.args.eval_batch_size / self._devices)
        return BatchingStats(
            None if self._size_finder is None else self._size_finder.settled_size,
            min(self._evaluation_size.rows, evaluation_share),
            self._oom_guard.oom_count,
            self._oom_guard.memory.peak_bytes() if with_peak else None,  # Reading it is slow on CUDA.
            self._split_statuses,
            self._memory_measurements.own,
            self._rescue is not None and self._rescue.has_rescued,
        )

    def _together(self) -> AbstractContextManager[None]:
        return nullcontext() if self._team_sync is None else self._team_sync.together()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._size_finder = self._rescue = self._batching_step = None
        self._memory_measurements.own = {}  # Free memory may have changed since an earlier call.
        self._split_statuses = self._split_dependent = frozenset()
        self._batches_trained = 0
        self._was_split_unverified = False
        self._is_resumed = bool(args[0] if args else kwargs.get("resume_from_checkpoint"))
        try:
            with self._together(), self._oom_guard.memory.limited():
                return super().train(*args, **kwargs)
        finally:
            self._batching_step = None
            if self._rescue is not None:
                self._rescue.close()
            self._loaders.close()

    def _epoch_loader(self, loader: Any) -> Any:
        self._loaded_batches.collate_with(loader)
        if self._restarts_workers:
            renew_dataset(loader)
        # An override ahead of the mixin would get the batches before they are unpacked.
        is_ahead = type(self).get_batch_samples is not AutoBatchMixin.get_batch_samples
        return loader if is_ahead else with_examples(loader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        self._loaded_batches.clear()
        return super().get_batch_samples(map(self._loaded_batches.unpack, epoch_iterator), *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        loss_of = self._size_finder.gradients.loss if self._size_finder else self._new_loss()
        batch = loss_of.batch(inputs, self._loaded_batches.source_of(inputs))
        if self._team_sync is not None:
            batch, num_items_in_batch = self._team_sync.same_batch(batch, num_items_in_batch)
        rescue = self._rescue or self._find_size(Gradients(loss_of, model, super().training_step), batch)
        size_finder = rescue.finder
        if self._batching_step is None or self._batching_step.number != self.state.global_step:
            self._batching_step = self._new_step(rescue)
        self._batches_trained += 1
        with self._oom_guard.memory.measuring() if self._batches_trained <= MEASURED_STEPS else nullcontext():
            loss = self._batching_step.add(batch, num_items_in_batch)
        self.last_batch_size = batch.rows
        # An unverified step is judged by the latest check, which may have shown more.
        self._split_statuses |= self._batching_step.statuses - {"unverified"}
        self._was_split_unverified |= "unverified" in self._batching_step.statuses
        if self._was_split_unverified and size_finder.exactness.status == "unsplittable":
            self._split_statuses |= {"unsplittable"}
        if self._team_sync is None:
            return loss
        return self._team_sync.all_reduce(loss, size_finder.gradients, size_finder.buffers_change)

    def floating_point_ops(self, inputs: Any) -> int:
        if self.is_in_train and self._size_finder is None:  # Trainer calls this after each training_step.
            raise TypeError(
                f"{type(self).__name__}.training_step replaces AutoBatchMixin's, so no batch would be fitted "
                "to memory. Move it to a Trainer subclass that comes after the mixin: "
                "class Mine(AutoBatchMixin, MyTrainer)"
            )
        return super().floating_point_ops(inputs)

    def _new_loss(self) -> Loss:
        # A loss that splits its batch itself cannot share it with other workers.
        return Loss(self, may_split_itself=self._team is None and self._splitting != "never")

    def _new_step(self, rescue: Rescue) -> Step:
        if self._team_sync is None:
            return Step(self.state.global_step, rescue)
        step_class = CachedTeamStep if rescue.finder.gradients.loss.is_cached else TeamStep
        return step_class(self.state.global_step, rescue, self._team_sync)

    def _find_size(self, gradients: Gradients, first: Batch) -> Rescue:
        """Checks and probes at the first step, when the model is wrapped and any checkpoint is loaded."""
        refuse_if_fused_with_backward(self.optimizer)
        if self._team_sync is not None:
            self._team_sync.share_weights()
        bounds = self.min_batch_size, self._splitting, self._max_rows, self._devices
        known = None if self.known_verdict is None else ExactnessResult(**self.known_verdict)
        size_finder = MicroBatchSizeFinder(
            gradients, self._oom_guard, self._memory_measurements, *bounds, known
        )
        self._size_finder, self._rescue = size_finder, Rescue(size_finder, self._may_rescue)
        size_finder.check(self.callback_handler.train_dataloader, first)
        if self._team_sync is not None:
            self._team_sync.agree(size_finder)
        self._rescue.find_size(first)
        if size_finder.exactness.status == "unverified":
            logger.warning(f"Splitting is unverified for this run: {size_finder.exactness.evidence}.")
        return self._rescue

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.settled_batch_size is not None and ("loss" in logs or "train_loss" in logs):
            logs = {**logs, "settled_batch_size": self.settled_batch_size, "oom_count": self.oom_count}
        super().log(logs, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._last_split_evaluation = None
        metrics = super().evaluate(*args, **kwargs)
        if self._last_split_evaluation is not None:
            evaluation, prefix, computed = self._last_split_evaluation
            names = {
                name.removeprefix(f"{prefix}_").removeprefix("eval_"): name in computed for name in metrics
            }
            self._split_dependent |= evaluation.own_metrics.dependent_among(names)
            self._last_split_evaluation = None
        return metrics

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        exact_only = self._splitting == "exact"
        # An override ahead of the mixin must see the logits first, and may make its own.
        is_ahead = type(self).prediction_step is not AutoBatchMixin.prediction_step
        preprocess = self.preprocess_logits_for_metrics
        in_step, in_loop = (None, preprocess) if is_ahead else (preprocess, None)
        evaluation = Evaluation(
            self._new_loss(),
            self._oom_guard,
            self._evaluation_size,
            self._size_finder,
            exact_only,
            self._team,
            in_step,
        )
        batches = LoadedBatches(keeps_last_only=True)
        batches.collate_with(dataloader)
        loader = UnpackingLoader(dataloader, batches.unpack)
        with (
            self._together(),
            self._oom_guard.memory.limited(),
            replaced(self, "_loaded_batches", batches),
            replaced(self, "_evaluation", evaluation),
            replaced(self, "preprocess_logits_for_metrics", in_loop),
        ):
            if self._team_sync is not None and self._batching_step is None:  # In training they are equal.
                self._team_sync.share_weights()
            output = super().evaluation_loop(
                loader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
            self._split_statuses |= evaluation.statuses
            name, mean = f"{metric_key_prefix}_loss", evaluation.mean_loss
            keeps_stocks = mean is None or (self.follows_stock and math.isfinite(mean))
            if not keeps_stocks and evaluation.is_stock_mean(output.metrics.get(name, math.nan)):
                output.metrics[name] = mean
            if self._team is not None:  # Metrics may be random, and callbacks act on them.
                output.metrics.update(self._team.broadcast(output.metrics))
        if evaluation.statuses:
            self._last_split_evaluation = evaluation, metric_key_prefix, set(output.metrics)
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        stock_step = super().prediction_step
        if self._evaluation is None:
            return stock_step(model, inputs, *args, **kwargs)
        batch = self._evaluation.loss.batch(inputs, self._loaded_batches.source_of(inputs))
        if self._team_sync is not None:
            batch, _ = self._team_sync.same_batch(batch)

        def run(part: Any, loss_only: bool) -> Any:
            if loss_only and args:
                return stock_step(model, part, True, *args[1:], **kwargs)
            return stock_step(model, part, *args, **kwargs)

        return self._evaluation.predict(model, batch, run)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        # Stock seeds persistent workers before the first checkpoint, so only a resume would draw once more.
        is_stocks = self.follows_stock and not self._is_resumed
        return loader if is_stocks else with_own_generator(loader, self.args.seed)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        make = partial(super().get_eval_dataloader, eval_dataset)
        return self._loaders.get(self.eval_dataset if dataset is None else dataset, make)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._loaders.get(test_dataset, partial(super().get_test_dataloader, test_dataset))

    def end(self) -> None:
        """Ends the run, and stops the data loader workers of evaluations that ran outside `train`."""
        self._loaders.close()
        self.accelerator.end_training()

    def _resident_tensors(self) -> Iterator[torch.Tensor]:
        yield from self.model.parameters()
        yield from self.model.buffers()
        if self.optimizer is not None:
            yield from tensors_in(self.optimizer.state)


class AutoBatchTrainer(AutoBatchMixin, Trainer):
    """Runs each batch in micro-batches that fit. It takes the arguments of `Trainer` and `AutoBatchMixin`."""

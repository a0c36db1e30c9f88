"""Joins the batching core to Trainer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import torch
from transformers import Trainer
from transformers.utils import logging

from trials.batching.attempts import Attempts
from trials.batching.batch import tensors_in
from trials.batching.evaluation import Evaluation, PassSize
from trials.batching.gradients import Gradients, Loss
from trials.batching.loaders import Loaders, with_own_generator
from trials.batching.memory import device_memory
from trials.batching.optimizer_room import refuse_if_fused_with_backward
from trials.batching.private_torch import stop_workers
from trials.batching.private_transformers import PrivateTrainerNames, forget_evaluation_loaders
from trials.batching.settling import Sizer, Splitting
from trials.batching.step import Step
from trials.batching.untouched import replaced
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
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_up_batching(min_batch_size, memory_limit, splitting)

    def _set_up_batching(self, min_batch_size: int, limit: int | str | None, splitting: Splitting) -> None:
        if not isinstance(min_batch_size, int) or min_batch_size < 1:
            raise ValueError(f"min_batch_size must be an integer of 1 or more, not {min_batch_size!r}.")
        if splitting not in get_args(Splitting):
            raise ValueError(f"splitting must be one of {get_args(Splitting)}, not {splitting!r}.")
        args = self.args
        if args.world_size > 1 or args.n_gpu > 1 or self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ValueError(
                "AutoBatchMixin trains on one device, without DDP, DataParallel, FSDP or DeepSpeed. "
                "On a machine with several GPUs, choose one with CUDA_VISIBLE_DEVICES."
            )
        if args.auto_find_batch_size:
            logger.warning("auto_find_batch_size is turned off: it would change the batch, and so the run.")
            args.auto_find_batch_size = False
        if args.dataloader_num_workers > 0:
            args.dataloader_persistent_workers = True
        self.min_batch_size = min_batch_size
        self._splitting = splitting
        limit_bytes = None if limit is None else parse_bytes(limit)
        self._attempts = Attempts(device_memory(args.device, limit_bytes, self._resident_tensors))
        self._loaders = Loaders()
        self._evaluation_size = PassSize()
        self._evaluation: Evaluation | None = None
        self._sizer: Sizer | None = None
        self._step: Step | None = None
        self._is_approximate = False

    @property
    def settled_batch_size(self) -> int | None:
        """The rows of a training pass that fit at the data's 99th-percentile length. None until measured."""
        return None if self._sizer is None else self._sizer.capacity.rows

    @property
    def settled_eval_batch_size(self) -> int:
        return self._evaluation_size.rows or self.args.eval_batch_size

    @property
    def oom_count(self) -> int:
        """How often memory has run out, in the probes too."""
        return self._attempts.oom_count

    @property
    def peak_memory_mb(self) -> float | None:
        peak = self._attempts.memory.peak_bytes()
        return None if peak is None else peak / MB

    @property
    def exactness(self) -> str:
        """One of exact, unverified, unsplittable (and never split) and approximate (split all the same)."""
        if self._is_approximate:
            return "approximate"
        return "unverified" if self._sizer is None else self._sizer.verdict.exactness

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._sizer = self._step = None
        self._is_approximate = False
        try:
            with self._attempts.memory.limited():
                return super().train(*args, **kwargs)
        finally:
            self._step = None
            self._stop_workers()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if self._sizer is None:
            self._settle(model, inputs)
        assert self._sizer is not None
        if self._step is None or self._step.number != self.state.global_step:
            self._step = Step(self.state.global_step, self._gradients, self._attempts, self._sizer)
        loss = self._step.add(self._gradients.loss.batch(inputs), num_items_in_batch)
        self._is_approximate |= self._step.was_split and self._sizer.verdict.exactness == "unsplittable"
        return loss

    def _settle(self, model: Any, inputs: Any) -> None:
        """At the first step, when the model is wrapped and a resumed state has been loaded."""
        refuse_if_fused_with_backward(self.optimizer)
        self._gradients = Gradients(Loss(self), model, super().training_step)
        self._sizer = Sizer(self._gradients, self._attempts, self.min_batch_size, self._splitting)
        self._sizer.settle(self.callback_handler.train_dataloader, self._gradients.loss.batch(inputs))
        if self._sizer.verdict.exactness == "unverified":
            logger.warning(f"Splitting is unverified for this run: {self._sizer.verdict.evidence}.")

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
        evaluation = Evaluation(Loss(self), self._attempts, self._evaluation_size, self._sizer, exact_only)
        with (
            self._attempts.memory.limited(),
            replaced(self, "_evaluation", evaluation),
            replaced(self, "preprocess_logits_for_metrics", None),
        ):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        self._is_approximate |= evaluation.is_approximate
        if evaluation.mean_loss is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = evaluation.mean_loss
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        stock_step = super().prediction_step
        if self._evaluation is None:
            return stock_step(model, inputs, *args, **kwargs)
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

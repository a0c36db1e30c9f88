"""Builds a trial's Trainer from its parts."""

from pathlib import Path
from typing import Any

from trials.batching import AutoBatchMixin
from trials.running.arguments import merge_arguments
from trials.running.optimizers import find_optimizer, optimizer_keywords
from trials.running.parts import Parts
from trials.running.reporting import Reported
from trials.spec import TrialSpec


def build_trainer(spec: TrialSpec, parts: Parts, batch_size: int | None = None) -> Any:
    """`batch_size` replaces the requested one, when the trial starts over with a smaller batch."""
    training = dict(spec.settings["training"])
    if batch_size is not None:
        training["batch_size"] = batch_size
    optimizer_class = find_optimizer(training.get("optim"), spec.code_folder)
    fields = {key: value for key, value in training.items() if key != "optim" or optimizer_class is None}
    args = merge_arguments(
        parts.arguments_class, parts.base_arguments, fields, Path(spec.directory), spec.gpus > 0
    )
    keywords = parts.keywords | optimizer_keywords(parts.keywords, optimizer_class, args, training)
    if spec.tensorboard:
        keywords["callbacks"] = [*(keywords.get("callbacks") or []), _tensorboard(spec)]
    is_mixed = issubclass(parts.trainer_class, AutoBatchMixin)
    bases = (Reported, parts.trainer_class) if is_mixed else (Reported, AutoBatchMixin, parts.trainer_class)
    memory = spec.memory
    return type(parts.trainer_class.__name__, bases, {})(
        **keywords,
        args=args,
        min_batch_size=memory.min_batch_size,
        memory_limit=memory.limit_bytes,
        splitting="never" if memory.on_oom == "shrink" else "always" if memory.allow_inexact else "exact",
    )


def _tensorboard(spec: TrialSpec) -> Any:
    from tensorboardX import SummaryWriter
    from transformers.integrations import TensorBoardCallback

    return TensorBoardCallback(SummaryWriter(str(Path(spec.directory, "tensorboard"))))

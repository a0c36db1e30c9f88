"""Builds a trial's Trainer from its components."""

from pathlib import Path
from typing import Any

import torch
from transformers import EarlyStoppingCallback
from transformers.trainer_utils import has_length

from trials.batching import AutoBatchMixin
from trials.batching.memory.share import CUDA_CONTEXT_BYTES
from trials.batching.private_transformers import ResumePositionMixin
from trials.errors import InputError
from trials.spec import TRAINER_OUTPUT, TrialSpec
from trials.training.callbacks.pbt import PbtMixin
from trials.training.callbacks.reporting_mixin import ReportingMixin
from trials.training.callbacks.run_metadata import device_kind
from trials.training.private_evaluation import AddedEvaluationMixin
from trials.training.setup.access_tracking import TrackedSettings
from trials.training.setup.arguments import merge_arguments
from trials.training.setup.components import TrainerComponents
from trials.training.setup.ignored_settings import IgnoredSettingsMixin
from trials.training.setup.optimizers import choose_optimizer, configure_ready_made, find_optimizer
from trials.units import MB


def build_trainer(
    spec: TrialSpec, components: TrainerComponents, batch_size: int | None = None, team: Any = None
) -> Any:
    """Returns the Trainer. `batch_size` replaces the requested one if the trial starts over smaller."""
    training = dict(spec.settings["training"])
    if batch_size is not None:
        training["batch_size"] = batch_size
    optimizer_class = find_optimizer(training.get("optim"), spec.code_folder)
    fields = {key: value for key, value in training.items() if key != "optim" or optimizer_class is None}
    folder, use_gpu = Path(spec.directory, TRAINER_OUTPUT), spec.gpus > 0
    args = merge_arguments(components.arguments_class, components.base_arguments, fields, folder, use_gpu)
    keywords = components.keywords | _optimizer_keywords(components, optimizer_class, args, training)
    complete_arguments(args, keywords.get("train_dataset"), keywords.get("callbacks") or [], spec)
    trainer = trial_class(components.trainer_class, spec)(
        **keywords, args=args, **batching_options(spec, team)
    )
    trainer.known_verdict = spec.memory.verdict
    if components.settings is not None:
        trainer.check_settings(components.settings, training, optimizer_class)
    return trainer


def trial_class(trainer_class: type, spec: TrialSpec) -> Any:
    bases: list[type] = [AddedEvaluationMixin, ReportingMixin, ResumePositionMixin]
    if spec.splits is None:
        bases.append(IgnoredSettingsMixin)
    if spec.is_mutated:
        bases.insert(0, PbtMixin)
    if not issubclass(trainer_class, AutoBatchMixin):
        bases.append(AutoBatchMixin)
    return type(trainer_class.__name__, (*bases, trainer_class), {})


def batching_options(spec: TrialSpec, team: Any) -> dict[str, Any]:
    """Returns the keywords of AutoBatchMixin."""
    memory, limit = spec.memory, spec.memory.limit_bytes
    device = torch.device("cuda" if spec.gpus > 0 and torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        limit = limit_for_share(limit, spec.gpus, torch.cuda.get_device_properties(device).total_memory)
    known = memory.known.get(device_kind(device))
    return {
        "min_batch_size": memory.min_batch_size,
        "memory_limit": limit,
        "rescue": memory.rescue,
        "max_micro_batch": memory.max_micro_batch,
        "team": team,
        "findings": known and known.findings,
        "trust_findings": bool(known and known.is_trusted),
        "splitting": "never" if memory.on_oom == "shrink" else "always" if memory.allow_inexact else "exact",
    }


def limit_for_share(limit: int | None, share: float, device_bytes: int) -> int | None:
    """Caps a trial's memory at its share of the GPU, because Ray counts shares without enforcing them."""
    if share >= 1:
        return limit
    cap = int(device_bytes * share) - CUDA_CONTEXT_BYTES
    if cap <= 0:
        raise InputError(
            f"resources.gpus: {share:g} of this GPU's {device_bytes / MB:,.0f} MB does not even hold a CUDA "
            f"context of {CUDA_CONTEXT_BYTES // MB} MB. Raise the share"
        )
    return min(cap, limit or cap)


def _optimizer_keywords(
    components: TrainerComponents, optimizer_class: Any, args: Any, training: dict[str, Any]
) -> Any:
    given, settings = components.keywords, components.settings
    ready_made, schedule = given.get("optimizers") or (None, None)
    if ready_made is None or settings is None:
        chosen = choose_optimizer(given, optimizer_class, args, training, components.notices)
        # A subclass's constructor need not take this keyword.
        is_needed = chosen is not None or "optimizer_cls_and_kwargs" in given
        return {"optimizer_cls_and_kwargs": chosen} if is_needed else {}
    components.notices += complete_ready_made(ready_made, schedule is not None, training, settings)
    return {}


def complete_ready_made(
    optimizer: Any, has_schedule: bool, training: dict[str, Any], settings: TrackedSettings
) -> list[str]:
    """Gives a script's optimizer the values that the script has not read, and returns any notices."""
    unread = {key: value for key, value in training.items() if not settings.was_read(f"training.{key}")}
    configure_ready_made(optimizer, has_schedule, unread)
    return [
        f"training.{key} sets the number of steps, but the script's schedule was made without reading it"
        for key in ("batch_size", "num_train_epochs", "max_steps")
        if has_schedule and key in unread
    ]


def complete_arguments(args: Any, stream: Any, callbacks: list[Any], spec: TrialSpec) -> None:
    if stream is not None and not has_length(stream) and args.max_steps <= 0:
        raise InputError("the training data has no length, so epochs cannot bound it. Set training.max_steps")
    stops_early = any(isinstance(each, EarlyStoppingCallback) for each in callbacks)
    if stops_early and args.metric_for_best_model is None:
        args.metric_for_best_model, args.greater_is_better = spec.metric, spec.goal == "maximize"

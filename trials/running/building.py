"""Builds a trial's Trainer from its parts."""

from pathlib import Path
from typing import Any

import torch

from trials.batching import AutoBatchMixin
from trials.errors import InputError
from trials.running.arguments import merge_arguments
from trials.running.optimizers import find_optimizer, optimizer_keywords
from trials.running.parts import Parts
from trials.running.reporting import Reported
from trials.spec import TRAINER_OUTPUT, TrialSpec
from trials.units import MB

# A process's CUDA context and library workspaces lie outside torch's allocator.
CUDA_CONTEXT_BYTES = 700 * MB


def build_trainer(spec: TrialSpec, parts: Parts, batch_size: int | None = None, team: Any = None) -> Any:
    """`batch_size` replaces the requested one, when the trial starts over with a smaller batch."""
    training = dict(spec.settings["training"])
    if batch_size is not None:
        training["batch_size"] = batch_size
    optimizer_class = find_optimizer(training.get("optim"), spec.code_folder)
    fields = {key: value for key, value in training.items() if key != "optim" or optimizer_class is None}
    args = merge_arguments(
        parts.arguments_class,
        parts.base_arguments,
        fields,
        Path(spec.directory, TRAINER_OUTPUT),
        spec.gpus > 0,
    )
    keywords = parts.keywords | optimizer_keywords(parts.keywords, optimizer_class, args, training)
    if spec.tensorboard and (team is None or team.rank == 0):
        keywords["callbacks"] = [*(keywords.get("callbacks") or []), _tensorboard(spec)]
    is_mixed = issubclass(parts.trainer_class, AutoBatchMixin)
    bases = (Reported, parts.trainer_class) if is_mixed else (Reported, AutoBatchMixin, parts.trainer_class)
    memory, limit = spec.memory, spec.memory.limit_bytes
    if args.device.type == "cuda":
        limit = limit_for_share(limit, spec.gpus, torch.cuda.get_device_properties(args.device).total_memory)
    return type(parts.trainer_class.__name__, bases, {})(
        **keywords,
        args=args,
        min_batch_size=memory.min_batch_size,
        memory_limit=limit,
        max_micro_batch=memory.max_micro_batch,
        team=team,
        splitting="never" if memory.on_oom == "shrink" else "always" if memory.allow_inexact else "exact",
    )


def limit_for_share(limit: int | None, share: float, device_bytes: int) -> int | None:
    """Ray only counts a GPU's shares. Capping each trial keeps it from starving its neighbours."""
    if share >= 1:
        return limit
    cap = int(device_bytes * share) - CUDA_CONTEXT_BYTES
    if cap <= 0:
        raise InputError(
            f"resources.gpus: {share:g} of this GPU's {device_bytes / MB:,.0f} MB does not even hold a CUDA "
            f"context of {CUDA_CONTEXT_BYTES // MB} MB. Raise the share"
        )
    return min(cap, limit or cap)


def _tensorboard(spec: TrialSpec) -> Any:
    from tensorboardX import SummaryWriter
    from transformers.integrations import TensorBoardCallback

    return TensorBoardCallback(SummaryWriter(str(spec.tensorboard_dir)))

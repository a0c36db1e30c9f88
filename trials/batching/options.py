"""Validates the Trainer's batching options, and rejects unsupported distributed setups."""

from typing import Any, Literal, get_args

Splitting = Literal["exact", "always", "never"]


def check_options(min_batch_size: int, splitting: Splitting, max_micro_batch: int | None) -> None:
    if max_micro_batch is not None and (not isinstance(max_micro_batch, int) or max_micro_batch < 1):
        raise ValueError(f"max_micro_batch must be an integer of 1 or more, not {max_micro_batch!r}.")
    if not isinstance(min_batch_size, int) or min_batch_size < 1:
        raise ValueError(f"min_batch_size must be an integer of 1 or more, not {min_batch_size!r}.")
    if splitting not in get_args(Splitting):
        raise ValueError(f"splitting must be one of {get_args(Splitting)}, not {splitting!r}.")


def refuse_if_distributed(trainer: Any) -> None:
    args = trainer.args
    if args.world_size > 1 or args.n_gpu > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise ValueError(
            "AutoBatchMixin trains on one device, without DDP, DataParallel, FSDP or DeepSpeed. "
            "On a machine with several GPUs, choose one with CUDA_VISIBLE_DEVICES. To use several, "
            "start one plain process for each, and pass `team`."
        )

"""Makes a trial's TrainingArguments from the script's, the config's and the sweep's."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from trials.errors import InputError

# The evaluation batch is the same on any hardware. Only its micro-batches adapt to memory.
EVALUATION_BATCH_SIZE = 64
BUILT_IN_DEFAULTS = {"per_device_eval_batch_size": EVALUATION_BATCH_SIZE, "logging_steps": 0.02}
_SET_BY_THE_SWEEP = {
    "gradient_accumulation_steps": 1,
    "auto_find_batch_size": False,
    "save_strategy": "no",
    "load_best_model_at_end": False,
    "resume_from_checkpoint": None,
    "restore_callback_states_from_checkpoint": True,
    "ignore_data_skip": False,
    "save_only_model": False,
    "save_total_limit": None,
    "push_to_hub": False,
    "report_to": "none",
    "disable_tqdm": True,
    "logging_nan_inf_filter": False,  # It would log a NaN loss as 0.0.
}
# The newer name wins in transformers, and its alias gets the same value.
_ALIASES = {"gradient_checkpointing": "activation_checkpointing"}


def chosen_fields(args: TrainingArguments, training: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that a script has set, except those that would defeat the config."""
    untouched = type(args)(output_dir=args.output_dir, use_cpu=args.use_cpu)
    chosen = {
        field.name: getattr(args, field.name)
        for field in dataclasses.fields(args)
        if field.init and getattr(args, field.name) != getattr(untouched, field.name)
    }
    if args.fsdp or args.deepspeed:
        raise InputError("the script's TrainingArguments use FSDP or DeepSpeed. Use resources.workers")
    if _epochs_replace_steps(args, training):
        del chosen["max_steps"]
    if "logging_steps" in training:
        chosen.pop("logging_strategy", None)
    if training.get("warmup_steps") and args.lr_scheduler_type == "constant":
        chosen["lr_scheduler_type"] = "constant_with_warmup"
    return {name: value for name, value in chosen.items() if _ALIASES.get(name) not in chosen}


def notices(args: TrainingArguments, training: Mapping[str, Any]) -> list[str]:
    """Returns a notice for each change to a script's arguments that affects the experiment."""
    found = []
    steps, rows = args.gradient_accumulation_steps, args.per_device_train_batch_size
    if steps > 1:
        result = "training.batch_size" if "batch_size" in training else f"a batch size of {steps * rows}"
        found.append(f"the script's {steps} accumulation steps of {rows} rows are folded into {result}")
    if args.auto_find_batch_size:
        found.append("the script's auto_find_batch_size is turned off: it would change the batch")
    if _epochs_replace_steps(args, training):
        found.append(f"training.num_train_epochs replaces the script's max_steps of {args.max_steps}")
    return found


def _epochs_replace_steps(args: TrainingArguments, training: Mapping[str, Any]) -> bool:
    return args.max_steps > 0 and "num_train_epochs" in training and "max_steps" not in training


def merge_arguments(
    arguments_class: type[TrainingArguments],
    base: Mapping[str, Any],
    training: Mapping[str, Any],
    folder: Path,
    use_gpu: bool,
) -> TrainingArguments:
    known = {field.name for field in dataclasses.fields(arguments_class) if field.init}
    configured = {name: value for name, value in training.items() if name in known}
    for alias, name in _ALIASES.items():
        if alias in configured and name in known:
            configured.setdefault(name, configured.pop(alias))
    if configured.get("eval_steps"):
        configured.setdefault("eval_strategy", "steps")
    fields = {"eval_strategy": "epoch", **base, **configured}
    scripts_batch = fields.get("per_device_train_batch_size", arguments_class.per_device_train_batch_size)
    batch_size = training.get("batch_size") or scripts_batch * fields.get("gradient_accumulation_steps", 1)
    fields |= _SET_BY_THE_SWEEP | {"per_device_train_batch_size": batch_size, "output_dir": str(folder)}
    fields["use_cpu"] = not use_gpu
    if not (use_gpu and torch.cuda.is_available()):
        fields |= {"dataloader_pin_memory": False, "tf32": None}
    return arguments_class(**fields)

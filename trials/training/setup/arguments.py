"""Makes a trial's TrainingArguments from the script's, the config's and the sweep's."""

import dataclasses
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from trials.batching.patching import replaced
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
_ALIASES = {f"gradient_checkpointing{end}": f"activation_checkpointing{end}" for end in ("", "_kwargs")}
# Each of these settings in a config clears the fields that would overrule it.
_OVERRULED_BY: dict[tuple[str, bool], dict[str, Any]] = {
    ("torch_compile", False): {"torch_compile_backend": None, "torch_compile_mode": None},
    ("fp16", True): {"bf16": False},
    ("bf16", True): {"fp16": False},
    ("fp16_full_eval", True): {"bf16_full_eval": False},
    ("bf16_full_eval", True): {"fp16_full_eval": False},
}
_FIRST_VALUES = "_first_values"
SHARDED = "the script's TrainingArguments use FSDP or DeepSpeed. Use resources.workers"


def recording() -> AbstractContextManager[None]:
    """Has each TrainingArguments keep its constructor's values, before `__post_init__` derives others."""

    def record(args: TrainingArguments, name: str, value: Any) -> None:
        if name in args.__dataclass_fields__ and name not in vars(args):
            vars(args).setdefault(_FIRST_VALUES, {})[name] = value
        object.__setattr__(args, name, value)

    return replaced(TrainingArguments, "__setattr__", record)


def chosen_fields(args: TrainingArguments, training: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a script has set, but neither what follows from it nor what would defeat the config."""
    if args.fsdp or args.deepspeed:
        raise InputError(SHARDED)
    chosen = _set_by_the_script(args)
    if args.load_best_model_at_end:  # The sweep turns that off, but early stopping reads what it implied.
        chosen["metric_for_best_model"] = args.metric_for_best_model
    if _epochs_replace_steps(args.max_steps, training):
        del chosen["max_steps"]
    if "logging_steps" in training:
        chosen.pop("logging_strategy", None)
    if training.get("warmup_steps") and args.lr_scheduler_type == "constant":
        chosen["lr_scheduler_type"] = "constant_with_warmup"
    return {name: value for name, value in chosen.items() if _ALIASES.get(name) not in chosen}


def _set_by_the_script(args: TrainingArguments) -> dict[str, Any]:
    """Returns the constructor's values that are no defaults, and the attributes that were changed since."""
    fields = [field for field in dataclasses.fields(args) if field.init]
    first = vars(args).get(_FIRST_VALUES, {})
    given = {}
    for field in fields:
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if _differ(value := first.get(field.name, getattr(args, field.name)), default):
            given[field.name] = value
    rebuilt = vars(type(args)(**given))
    return given | {
        name: value
        for name, value in vars(args).items()
        if not name.startswith("_") and name != "distributed_state"
        if _differ(value, rebuilt.get(name, dataclasses.MISSING))
    }


def _differ(one: Any, other: Any) -> bool:
    return one is not other and (one == other) is not True  # An array compares element by element.


def notices(own: Mapping[str, Any], training: Mapping[str, Any]) -> list[str]:
    """Returns a notice for each change to a script's arguments that affects the experiment."""
    found = []
    steps, rows = own["gradient_accumulation_steps"], own["per_device_train_batch_size"]
    if steps > 1:
        result = "training.batch_size" if "batch_size" in training else f"a batch size of {steps * rows}"
        found.append(f"the script's {steps} accumulation steps of {rows} rows are folded into {result}")
    if own["auto_find_batch_size"]:
        found.append("the script's auto_find_batch_size is turned off: it would change the batch")
    if _epochs_replace_steps(own["max_steps"], training):
        found.append(f"training.num_train_epochs replaces the script's max_steps of {own['max_steps']}")
    return found


def _epochs_replace_steps(max_steps: int, training: Mapping[str, Any]) -> bool:
    return max_steps > 0 and "num_train_epochs" in training and "max_steps" not in training


def configured_fields(training: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Returns the config's values for the `known` fields, and those that they need to take effect."""
    configured = {name: value for name, value in training.items() if name in known}
    for alias, name in _ALIASES.items():
        if alias in configured and name in known:
            configured.setdefault(name, configured.pop(alias))
    if configured.get("eval_steps"):
        configured.setdefault("eval_strategy", "steps")
    fields = dict(configured)
    for (name, value), cleared in _OVERRULED_BY.items():
        if configured.get(name) is value:
            fields |= {key: off for key, off in cleared.items() if not (value and configured.get(key))}
    return fields


def owned_fields(folder: Path, use_gpu: bool) -> dict[str, Any]:
    fields = _SET_BY_THE_SWEEP | {"output_dir": str(folder), "use_cpu": not use_gpu}
    if not (use_gpu and torch.cuda.is_available()):
        fields |= {"dataloader_pin_memory": False, "tf32": None}
    return fields


def merge_arguments(
    arguments_class: type[TrainingArguments],
    base: Mapping[str, Any],
    training: Mapping[str, Any],
    folder: Path,
    use_gpu: bool,
) -> TrainingArguments:
    known = {field.name for field in dataclasses.fields(arguments_class) if field.init}
    fields = {"eval_strategy": "epoch", **base, **configured_fields(training, known)}
    scripts_batch = fields.get("per_device_train_batch_size", arguments_class.per_device_train_batch_size)
    batch_size = training.get("batch_size") or scripts_batch * fields.get("gradient_accumulation_steps", 1)
    fields |= owned_fields(folder, use_gpu) | {"per_device_train_batch_size": batch_size}
    args = arguments_class(**{name: value for name, value in fields.items() if name in known})
    vars(args).update({name: value for name, value in base.items() if name not in known})
    return args

"""Lists Trainer's arguments by what becomes of them. Importing transformers for this would take seconds.

An argument that is not listed here, or whose value does not pass, is left to the script, as it was in W&B.
"""

import json
import math
from collections.abc import Callable
from typing import Any

from orchestrator.config.schema.sections import MAX_SEED
from orchestrator.converting.sweep_file import as_number, is_number

# Returns the value that the config takes, or raises ValueError.
Check = Callable[[Any], Any]

_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
_OPTIMIZERS = """
    adamw_torch adamw_torch_fused adamw_bnb_8bit adamw_8bit adamw_torch_4bit adamw_torch_8bit adafactor
    adagrad ademamix lion_8bit lion_32bit paged_adamw_8bit paged_adamw_32bit paged_lion_8bit
    paged_lion_32bit rmsprop sgd schedule_free_adamw schedule_free_radam schedule_free_sgd stable_adamw"""
_SCHEDULES = """
    linear cosine cosine_with_restarts polynomial constant constant_with_warmup inverse_sqrt
    reduce_lr_on_plateau cosine_with_min_lr warmup_stable_decay"""
_SWITCHES = """
    bf16 fp16 tf32 bf16_full_eval fp16_full_eval gradient_checkpointing activation_checkpointing
    torch_compile use_liger_kernel full_determinism eval_on_start logging_first_step dataloader_drop_last
    dataloader_pin_memory dataloader_persistent_workers"""


def boolean(value: Any) -> bool:
    if str(value).lower() not in _TRUE + _FALSE:
        raise ValueError
    return str(value).lower() in _TRUE


def _number(holds: Callable[[Any], bool], kind: Check = float) -> Check:
    def check(value: Any) -> Any:
        if not (is_number(number := as_number(value)) and holds(number)):
            raise ValueError
        return kind(number)

    return check


def whole(low: int, high: int = 2**31) -> Check:
    return _number(lambda number: low <= number <= high and number % 1 == 0, int)


def _steps(takes_zero: bool) -> Check:
    def holds(number: float) -> bool:
        return (number > 0 or (takes_zero and number == 0)) and (number < 1 or number % 1 == 0)

    return _number(holds, lambda number: number if number % 1 else int(number))


def _one_of(names: str) -> Check:
    def check(value: Any) -> str:
        word = "no" if value is False else value  # W&B's YAML reads `no` as false.
        if word not in names.split():
            raise ValueError
        return word

    return check


def _mapping(value: Any) -> dict[str, Any]:
    mapping = json.loads(value) if isinstance(value, str) else value
    if not (isinstance(mapping, dict) and mapping and all(map(str.isidentifier, mapping))):
        raise ValueError
    if not all(isinstance(item, int | float) and math.isfinite(item) for item in mapping.values()):
        raise ValueError
    return mapping


_POSITIVE, _NOT_NEGATIVE = _number(lambda number: number > 0), _number(lambda number: number >= 0)
_UNDER_ONE = _number(lambda number: 0 <= number < 1)
FIELDS: dict[str, Check] = {
    **dict.fromkeys(("learning_rate", "weight_decay", "max_grad_norm"), _NOT_NEGATIVE),
    **dict.fromkeys(("neftune_noise_alpha", "eval_delay"), _NOT_NEGATIVE),
    **dict.fromkeys(("num_train_epochs", "adam_epsilon"), _POSITIVE),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "label_smoothing_factor"), _UNDER_ONE),
    **dict.fromkeys(("seed", "data_seed"), whole(0, MAX_SEED)),
    **dict.fromkeys(("eval_steps", "logging_steps"), _steps(takes_zero=False)),
    **dict.fromkeys(("eval_strategy", "logging_strategy"), _one_of("no steps epoch")),
    **dict.fromkeys(("lr_scheduler_kwargs", "gradient_checkpointing_kwargs"), _mapping),
    **dict.fromkeys(_SWITCHES.split(), boolean),
    "max_steps": _number(lambda number: number == -1 or (1 <= number < 2**63 and number % 1 == 0), int),
    "warmup_steps": _steps(takes_zero=True),
    "lr_scheduler_type": _one_of(_SCHEDULES),
    "optim": _one_of(_OPTIMIZERS),
    "train_sampling_strategy": _one_of("random sequential group_by_length"),
    "dataloader_num_workers": whole(0),
}
# transformers 5 has dropped these names. Each maps to the field that took its place.
RENAMED: dict[str, tuple[str, Check]] = {
    "evaluation_strategy": ("eval_strategy", FIELDS["eval_strategy"]),
    # A 1 would be one step. Trainer rounds the steps up, so the fraction next to it gives them all.
    "warmup_ratio": (
        "warmup_steps",
        _number(lambda ratio: 0 <= ratio <= 1, lambda ratio: min(ratio, 1 - 1e-9)),
    ),
    "adafactor": ("optim", lambda value: "adafactor" if boolean(value) else "adamw_torch"),
    "group_by_length": (
        "train_sampling_strategy",
        lambda value: "group_by_length" if boolean(value) else "random",
    ),
}
# The sweep sets these itself, and the script runs without them.
OVERRULED = """
    overwrite_output_dir logging_dir auto_find_batch_size save_strategy save_steps save_total_limit
    save_only_model save_on_each_node save_safetensors report_to run_name disable_tqdm push_to_hub
    hub_model_id hub_token hub_strategy hub_private_repo hub_always_push hub_revision
    resume_from_checkpoint ignore_data_skip load_best_model_at_end use_cpu no_cuda local_rank
    ddp_find_unused_parameters ddp_backend ddp_timeout ddp_bucket_cap_mb ddp_broadcast_buffers
    logging_nan_inf_filter deepspeed fsdp fsdp_config"""
PRECISIONS = ({"bf16", "fp16"}, {"bf16_full_eval", "fp16_full_eval"})
# A value under `training` would overrule the script's value for another field of its group.
GROUPS = (
    {"num_train_epochs", "max_steps"},
    {"lr_scheduler_type", "warmup_steps"},
    {"eval_strategy", "eval_steps"},
    {"logging_strategy", "logging_steps"},
    {"gradient_checkpointing", "activation_checkpointing"},
    *PRECISIONS,
)

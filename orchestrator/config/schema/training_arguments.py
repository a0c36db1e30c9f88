"""Declares the TrainingArguments fields that a config may set, typed from the installed transformers."""

import dataclasses
from enum import Enum
from fnmatch import fnmatchcase
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator
from pydantic.fields import FieldInfo

from orchestrator.config.schema.field_types import is_import_path
from orchestrator.config.schema.sections import MAX_SEED, declare
from trials.errors import suggestion
from trials.spec import Affects

# These are patterns, so that fields which transformers adds to these families are covered too.
_OWNED = {
    "output_dir logging_dir overwrite_output_dir": "Use the top-level output_dir",
    "per_device_train_batch_size train_batch_size": "Use training.batch_size",
    "gradient_accumulation_steps": "Use training.batch_size, which is split as memory requires",
    "per_device_eval_batch_size eval_accumulation_steps": "Evaluation finds the size that fits by itself",
    "auto_find_batch_size": "It fits batches to memory itself: see memory.on_oom and memory.min_batch_size",
    "save_* enable_jit_checkpoint": "It saves the checkpoints: use keep_models to say how many models stay",
    "report_to project trackio_*": "Runs go to MLflow: use the mlflow section, or tensorboard: true",
    "run_name": "Use the top-level name",
    "disable_tqdm": "It shows the progress of all trials itself",
    "push_to_hub* hub_*": "Trials are not pushed to the Hub: upload the winner's folder",
    "resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint": "Use sweep --resume",
    "load_best_model_at_end": "Each trial keeps the weights with its best score: use metric.name",
    "metric_for_best_model": "Use metric.name",
    "greater_is_better": "Use metric.goal",
    "use_cpu no_cuda": "Use resources.gpus: 0",
    "ddp_* local_rank parallelism_config accelerator_config average_tokens_across_devices "
    "log_on_each_node log_level_replica eval_use_gather_object": "It places trials on devices: use resources",
    "logging_nan_inf_filter": "It must see a NaN loss to stop a trial that diverges",
    "prediction_loss_only batch_eval_metrics": "It needs the task's metrics over the whole validation set",
    "remove_unused_columns label_names": "The task decides what the model gets: use data.columns",
    "do_train do_eval do_predict": "Every trial trains and is evaluated; test data scores the winner",
}
_SHARDED = "sharded training (FSDP, DeepSpeed) is not supported, because each trial holds its whole model"
_REFUSALS = {
    **{
        pattern: f"the sweep owns this setting. {advice}"
        for patterns, advice in _OWNED.items()
        for pattern in patterns.split()
    },
    "fsdp*": _SHARDED,
    "deepspeed*": _SHARDED,
    "warmup_ratio": "use training.warmup_steps, which takes a fraction such as 0.1 too",
    "evaluation_strategy": "use training.eval_strategy",
}
# These can change in a running optimizer.
MUTABLE = tuple(
    f"training.{name}"
    for name in ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm")
)
_RESULTS_ONLY = {"affects": Affects.RESULTS}
# A field that says nothing here is unbounded, and taken to affect memory as well as results.
_DECLARED: dict[str, dict[str, Any]] = {
    "learning_rate": {"ge": 0, **_RESULTS_ONLY},
    "lr_scheduler_type": _RESULTS_ONLY,
    "lr_scheduler_kwargs": _RESULTS_ONLY,
    "num_train_epochs": {"gt": 0, **_RESULTS_ONLY},
    "max_steps": _RESULTS_ONLY,
    "weight_decay": {"ge": 0, **_RESULTS_ONLY},
    "adam_beta1": {"ge": 0, "lt": 1, **_RESULTS_ONLY},
    "adam_beta2": {"ge": 0, "lt": 1, **_RESULTS_ONLY},
    "adam_epsilon": {"gt": 0, **_RESULTS_ONLY},
    "max_grad_norm": {"ge": 0},
    "label_smoothing_factor": {"ge": 0, "lt": 1},
    "neftune_noise_alpha": {"ge": 0},
    "warmup_steps": {"ge": 0, **_RESULTS_ONLY},
    "logging_strategy": _RESULTS_ONLY,
    "logging_steps": {"gt": 0, **_RESULTS_ONLY},
    "eval_strategy": _RESULTS_ONLY,
    "eval_steps": {"gt": 0, **_RESULTS_ONLY},
    "eval_delay": {"ge": 0},
    "torch_empty_cache_steps": {"ge": 1},
    "dataloader_num_workers": {"ge": 0},
    "dataloader_prefetch_factor": {"ge": 1},
    "seed": {"ge": 0, "le": MAX_SEED, **_RESULTS_ONLY},
    "data_seed": {"ge": 0, "le": MAX_SEED, **_RESULTS_ONLY},
}


def refusal(name: str) -> str | None:
    """Says why a config may not set this field, if it may not."""
    return next((reason for pattern, reason in _REFUSALS.items() if fnmatchcase(name, pattern)), None)


def affects_only_results(name: str | None) -> bool:
    return _DECLARED.get(name or "", {}).get("affects") is Affects.RESULTS


def takes_steps_or_fraction(key: str) -> bool:
    return _SPECIAL_TYPES.get(key.removeprefix("training.")) is _Steps


@cache
def training_fields() -> dict[str, FieldInfo]:
    from transformers import TrainingArguments

    return {
        field.name: FieldInfo.from_annotated_attribute(
            _annotation(field),
            declare(
                None if field.default is None else ...,
                field.metadata.get("help", field.name).replace("%%", "%"),
                **_DECLARED.get(field.name, {}),
            ),
        )
        for field in dataclasses.fields(TrainingArguments)
        if field.init and not refusal(field.name)
    }


def _annotation(field: dataclasses.Field[Any]) -> Any:
    if field.name in _SPECIAL_TYPES:
        return _SPECIAL_TYPES[field.name]
    members = (field.type,) if get_origin(field.type) is list else get_args(field.type) or (field.type,)
    kinds = [get_origin(member) or member for member in members]
    enums = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Enum)]
    if choices := [member.value for enum in enums for member in enum] or field.metadata.get("choices"):
        return Literal[tuple(choices)]
    if dict in kinds:
        return dict[str, Any]
    if list in kinds:
        return str | list[str] if str in kinds else list[str]
    return next((kind for kind in (str, float, int, bool) if kind in kinds), Any)


def optimizer_names() -> list[str]:
    from transformers.training_args import OptimizerNames

    return [*(optimizer.value for optimizer in OptimizerNames), "lamb"]


def _optimizer(text: str) -> str:
    module, _, name = text.rpartition(".")
    if text in optimizer_names() or is_import_path(text) or is_import_path(f"{module}:{name}"):
        return text
    raise ValueError(
        f"no optimizer named {text!r}. {suggestion(text, optimizer_names())} "
        "For another class, write package.module:Class"
    )


def _steps_or_fraction(number: float) -> float:
    if number.is_integer():
        return int(number)
    if number > 1:
        raise ValueError(f"got {number:g}, but it must be a whole number of steps, or a fraction under 1")
    return number


def _step_limit(steps: int) -> int:
    if steps < 1 and steps != -1:
        raise ValueError(f"got {steps}, but it must be at least 1, or -1 for no limit")
    return steps


_Steps = Annotated[float, AfterValidator(_steps_or_fraction)]
_SPECIAL_TYPES: dict[str, Any] = {
    "optim": Annotated[str, AfterValidator(_optimizer)],
    "max_steps": Annotated[int, AfterValidator(_step_limit)],
    "warmup_steps": _Steps,
    "logging_steps": _Steps,
    "eval_steps": _Steps,
    "include_num_input_tokens_seen": Literal["no", "all", "non_padding"],
    "debug": Literal["underflow_overflow", "tpu_metrics_debug"],
}

"""Declares the config's keys. Tasks add their options, and `training_arguments` those of TrainingArguments.

A key that names an input does not itself affect results: the input's fingerprint does.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from orchestrator.config.parsing.scalars import Scalar
from orchestrator.config.schema import field_types
from orchestrator.config.schema.search_space import MAX_TRIALS, Choice, Range
from trials.spec import Affects, Goal

MAX_SEED = 2**32 - 1
SWEEPABLE_SECTIONS = ("model", "data", "training")  # A script's config also has `script`.
# A single value for one of these sections stands for the key given here.
SHORT_FORMS = {
    "model": "name",
    "data.files": "train",
    "data.hub": "name",
    "metric": "name",
    "scheduler": "type",
}
_RESULTS, _MEMORY = Affects.RESULTS, Affects.MEMORY
_RETRAINING, _NOTHING = Affects.RETRAINING, Affects.NOTHING


def is_short_form(key: str, node: Any) -> bool:
    """Says whether what is written for a section stands for its main key. Only files come in lists."""
    return key == "data.files" if isinstance(node, list) else key in SHORT_FORMS and isinstance(node, Scalar)


def declare(default: Any, description: str, affects: Affects | None = None, **options: Any) -> Any:
    """Makes a key's field. `default` is `...` for a required key, and a function for a mutable value."""
    options["default_factory" if callable(default) else "default"] = default
    field = Field(description=description, **options)
    field.metadata += [] if affects is None else [affects]
    return field


def _derived(description: str, affects: Affects | None = None, **options: Any) -> Any:
    """Makes the field of a key whose default depends on other keys. Loading fills it in."""
    return declare(None, description, affects, **options)


def _section(section: type["Section"], description: str, affects: Affects | None = None) -> Any:
    return declare(section.model_construct, description, affects)


class Section(BaseModel):
    # The extra keys are the task's options and the fields of TrainingArguments.
    model_config = ConfigDict(frozen=True, defer_build=True, extra="allow")


class LoraConfig(Section):
    rank: int = declare(8, "The rank of each adapter.", ge=1)
    alpha: float = declare(16.0, "The adapters' output is scaled by alpha / rank.", _RESULTS, gt=0)
    dropout: float = declare(0.0, "Dropout on the adapters' input.", ge=0, lt=1)
    target_modules: str | list[str] | None = declare(
        None, "Module names, a pattern, or all-linear. By default every linear layer."
    )


class ModelConfig(Section):
    name: field_types.HubNameOrPath = declare(..., "A model on the Hub, or a folder.", _MEMORY)
    revision: str | None = declare(None, "A branch, tag or commit on the Hub.")
    config: dict[str, Any] = declare(dict, "Overrides of the model's config.")
    tokenizer: dict[str, Any] = declare(dict, "Options of the tokenizer, such as src_lang and tgt_lang.")
    lora: LoraConfig | None = declare(None, "Train LoRA adapters in place of the whole model.")
    quantization: Literal["4bit"] | None = declare(None, "4bit quantizes the frozen base, for QLoRA.")
    kernels: bool = declare(False, "Let transformers fetch optimised kernels from the Hub.")


class DataFiles(Section):
    train: field_types.DataPaths = declare(..., "The training rows: a file, a folder, a glob or a list.")
    validation: field_types.DataPaths | None = declare(
        None, "The rows that score the trials. By default a seeded split of the training rows."
    )
    test: field_types.DataPaths | None = declare(None, "The rows that score the winner, once.")


class HubData(Section):
    name: field_types.HubNameOrPath = declare(..., "A dataset on the Hub, or a folder.")
    subset: str | None = declare(None, "The dataset's subset, or configuration.")
    revision: str | None = declare(None, "A branch, tag or commit on the Hub.")
    splits: dict[Literal["train", "validation", "test"], str] = declare(
        dict, "The dataset's own names for train, validation and test."
    )


class DataConfig(Section):
    files: DataFiles | None = declare(None, "Local files. Give one of files, hub and loader.", _MEMORY)
    hub: HubData | None = declare(None, "A dataset on the Hub. Give one of files, hub and loader.")
    loader: field_types.Function | None = declare(None, "A module:function that returns the rows.")
    loader_kwargs: dict[str, Any] = declare(dict, "Keyword arguments for the loader.")
    columns: dict[str, str] = declare(
        dict, "The column for each of the task's roles, where the names differ."
    )
    header: bool = declare(
        True, "false if the files have none. data.columns then counts from 1.", _MEMORY | _RETRAINING
    )
    labels: list[str] | None = declare(
        None, "The classes or tags, in the order of their ids. By default the data's.", _MEMORY | _RETRAINING
    )
    max_length: int = declare(128, "Inputs are truncated to this many tokens.", ge=1)
    max_rows: int | None = declare(None, "Train on a seeded sample of this many rows.", ge=1)
    validation_fraction: float = declare(
        0.1, "The share of training rows held out when there is no validation data.", gt=0, lt=1
    )
    test_fraction: float | None = declare(
        None,
        "The share held out when there is no test data. By default none, and 0.1 in retrain.",
        gt=0,
        lt=1,
    )
    seed: int = declare(0, "Seeds the validation split and the sample.", ge=0, le=MAX_SEED)
    encoding: field_types.Encoding | None = declare(
        None, "The files' encoding. Detected by default.", _MEMORY | _RETRAINING
    )
    delimiter: field_types.Delimiter | None = declare(
        None, "One character, or tab. Detected by default.", _MEMORY | _RETRAINING
    )
    decimal: Literal[".", ","] | None = declare(
        None, "The decimal mark. Detected by default.", _MEMORY | _RETRAINING
    )


class TrainingConfig(Section):
    batch_size: int | None = declare(
        32, "Examples per optimizer step, on any hardware. A custom Trainer has no default.", _RESULTS, ge=1
    )
    optim_kwargs: dict[str, Any] = declare(dict, "Keyword arguments for the optimizer.")


class ScriptConfig(Section):
    args: dict[str, Any] | list[str] = declare(
        dict, "The script's command line: a mapping gives --name value, and a list is passed as it is."
    )
    env: dict[str, Any] = declare(dict, "Variables for the script's environment.")


class MetricConfig(Section):
    name: str = _derived("What the sweep optimises. By default the task's first metric.")
    goal: Goal = _derived("By default the metric's natural direction.")
    target: float | None = declare(None, "The sweep ends as soon as a trial reaches this score.", _RETRAINING)


class SearchConfig(Section):
    method: field_types.SamplerName = _derived(
        "grid, random, tpe, gp, or module:Class for an Optuna sampler. The default depends on the space."
    )
    method_kwargs: dict[str, Any] = declare(dict, "Keyword arguments for a sampler given as module:Class.")
    max_trials: int = _derived("By default 20, or the whole grid.", _RETRAINING, ge=1, le=MAX_TRIALS)
    seed: int = declare(0, "Seeds the sampler.", ge=0, le=MAX_SEED)
    max_minutes: float | None = declare(
        None, "Trials stop after this time, and the command soon after.", _RETRAINING, gt=0
    )
    warm_start: int = declare(
        0, "Begin with this many of the best settings of earlier sweeps.", _RETRAINING, ge=0
    )
    earlier_sweeps: int = declare(
        3, "How many earlier sweeps of this name gp learns from.", _RETRAINING, ge=0, le=20
    )
    start_with: list[dict[str, Any]] = declare(
        list, "Settings to try first, each a mapping of swept keys to values.", _RETRAINING
    )
    reuse: bool = declare(
        False, "Count earlier sweeps' trials of the very same experiment, and do not train them again."
    )
    patience: int | None = declare(
        None, "End the search after this many trials without a gain.", _RETRAINING, ge=1
    )
    max_device_hours: float | None = declare(
        None, "Running trials are stopped when the sweep has used this much.", _RETRAINING, gt=0
    )
    learning_rate_scaling: Literal["none", "linear", "sqrt"] = declare(
        "none", "How the learning rate grows with the batch size."
    )
    reference_batch_size: int = declare(32, "The batch size at which the rate is as written.", ge=1)
    finalists: int = declare(0, "Rerun this many of the best trials, and rank them by their mean.", ge=0)
    finalist_seeds: int = declare(3, "Seeds for each finalist, its first run included.", ge=2, le=100)


class SchedulerConfig(Section):
    type: field_types.SchedulerName = _derived("By default none for a grid, forecast for gp, else asha.")
    grace_epochs: float = declare(1.0, "Epochs before a trial can be stopped, or between pbt's rounds.", gt=0)
    reduction_factor: float = declare(2.0, "ASHA keeps one trial in this many at each rung.", gt=1)


class MemoryConfig(Section):
    min_batch_size: int = declare(1, "A trial is pruned if fewer rows fit in a micro-batch.", ge=1)
    limit: field_types.MemoryAmount | None = declare(
        None, "Memory per device, such as 300MB or 8GiB.", _RETRAINING
    )
    on_oom: Literal["split", "shrink"] = declare(
        "split", "split keeps the batch size; shrink lowers it and starts again."
    )
    allow_inexact: bool = declare(False, "Split a batch even where that changes the gradient.")
    rescue: bool = declare(False, "Try activation checkpointing before a trial collapses.")


class TierConfig(Section):
    cpus: float | None = declare(None, "CPUs for each worker. By default the tier's before.", gt=0)
    gpus: field_types.GpuShare | None = declare(
        None, "GPUs for each worker. By default the tier's before.", ge=0
    )
    accelerator: str | None = declare(None, "Ray's name for a type of GPU, such as A100.")
    memory_limit: field_types.MemoryAmount | None = declare(None, "Takes the place of memory.limit.")


class ResourcesConfig(Section):
    cpus: float = declare(1.0, "CPUs for each worker.", gt=0)
    gpus: field_types.GpuShare | Literal["auto"] | None = declare(
        None,
        "A GPU, or a share of one, for each worker. By default 1 if the cluster has any. "
        "auto shares each GPU among as many trials as gain from it.",
        ge=0,
    )
    accelerator: str | None = declare(None, "Ray's name for a type of GPU, such as T4. By default any.")
    workers: int = declare(1, "Devices over which each trial's batch is spread.", ge=1, le=1024)
    tiers: list[TierConfig] = declare(
        list, "Larger resources, in the order in which a collapsed trial tries them."
    )
    max_concurrent: int | None = declare(None, "The most trials that run at once.", ge=1)


class RecoveryConfig(Section):
    checkpoint_seconds: float = declare(300.0, "The training time between checkpoints.", ge=0)
    max_restarts: int = declare(3, "How often a trial is restarted after losing its process.", ge=0)
    stall_seconds: float = declare(
        1800.0, "A job that makes no progress for this long is restarted. 0 waits for ever.", _NOTHING, ge=0
    )


class RayConfig(Section):
    address: str | None = declare(None, "The Ray cluster to attach to.", repr=False)


class MlflowConfig(Section):
    tracking_uri: field_types.TrackingUri = _derived(
        "A database or a server. By default MLFLOW_TRACKING_URI, else SQLite under output_dir.", repr=False
    )
    experiment: str = _derived("The MLflow experiment. By default the sweep's name.")


class RetrainConfig(Section):
    model: field_types.RegisteredName | None = declare(
        None, "The name in MLflow's registry. By default the sweep's name."
    )
    alias: field_types.Alias = declare("champion", "The alias that marks the model in use.")
    min_improvement: float = declare(0.0, "The gain over the champion that a promotion needs.")
    floor: float | None = declare(None, "The worst held-out score that may be promoted.")
    confidence: float = declare(0.95, "The level of the gain's bootstrap interval.", gt=0, lt=1)
    require_significance: bool = declare(False, "Promote only if the interval rules out a loss.")
    keep_sweeps: int = declare(3, "How many of the latest sweeps keep their weights.", _NOTHING, ge=1)


class SweepConfig(Section):
    """Holds the whole config. With a build function, `model` and `data` are free-form mappings."""

    name: field_types.FolderName = _derived(
        "The sweep's name. By default the config file's, less its extension.", _RETRAINING
    )
    task: field_types.TaskName = declare(
        ..., "A built-in task, a script's path, or module:function for a custom Trainer.", _RESULTS
    )
    model: ModelConfig | dict[str, Any] = declare(..., "The model to fine-tune.")
    data: DataConfig | dict[str, Any] = declare(..., "Where the rows come from, and how to read them.")
    script: ScriptConfig | None = declare(None, "What the script gets, if the task is one.")
    training: TrainingConfig = _section(TrainingConfig, "The batch size, and TrainingArguments fields.")
    parameters: dict[str, Choice | Range] = declare(
        ...,
        "What to sweep: a dotted key to {values: [...]}, {min, max, log} or {from, times}. "
        "auto takes the task's usual space, and {} runs one trial.",
        _RESULTS,
    )
    metric: MetricConfig = _section(MetricConfig, "The validation score that ranks the trials.", _RESULTS)
    search: SearchConfig = _section(SearchConfig, "How the trials' values are chosen.", _RESULTS)
    scheduler: SchedulerConfig = _section(SchedulerConfig, "How weak trials are stopped early.", _RESULTS)
    memory: MemoryConfig = _section(MemoryConfig, "What happens when a batch does not fit.", _RESULTS)
    resources: ResourcesConfig = _section(ResourcesConfig, "What each trial gets.", _RETRAINING)
    recovery: RecoveryConfig = _section(
        RecoveryConfig, "What happens when a worker or a node is lost.", _RETRAINING
    )
    ray: RayConfig = _section(RayConfig, "Where the trials run.", _NOTHING)
    mlflow: MlflowConfig = _section(MlflowConfig, "Where the runs are recorded.", _NOTHING)
    output_dir: field_types.OutputFolder = declare(
        Path("sweeps"), "Holds one folder for each sweep.", _NOTHING
    )
    storage: field_types.Storage | None = declare(
        None, "A folder or s3:// URI that every node can use. By default output_dir.", _NOTHING, repr=False
    )
    keep_models: int = declare(3, "How many of the best trials keep their weights.", _NOTHING, ge=1)
    tensorboard: bool = declare(False, "Also write TensorBoard logs.", _RETRAINING)
    notify: list[str] = declare(list, "Apprise URLs that are told how each job ends.", _NOTHING, repr=False)
    retrain: RetrainConfig = _section(
        RetrainConfig, "When `retrain` promotes a model, and under what name.", _RETRAINING
    )

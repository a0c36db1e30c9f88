"""The config's keys. TrainingArguments' own are in `training_arguments`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from orchestrator.config.schema import field_types
from orchestrator.config.schema.search_space import MAX_TRIALS, Choice, Range
from trials.spec import Goal

MAX_SEED = 2**32 - 1
SWEEPABLE_SECTIONS = ("model", "data", "training")
# A single value for one of these sections stands for the key given here.
SHORT_FORMS = {
    "model": "name",
    "data.files": "train",
    "data.hub": "name",
    "metric": "name",
    "scheduler": "type",
}
# Only a task that lists one of these among its options takes it.
TASK_OPTIONS = (
    "model.generation",
    "data.max_target_length",
    "data.prefix",
    "training.margin",
    "training.similarity_scale",
)


def _derived(description: str, **options: Any) -> Any:
    """A key whose default depends on other keys. Loading fills it in."""
    return Field(None, description=description, **options)


def _mapping(description: str) -> Any:
    return Field(default_factory=dict, description=description)


def _section(section: type["Section"], description: str) -> Any:
    return Field(default_factory=section.model_construct, description=description)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class LoraConfig(Section):
    rank: int = Field(8, ge=1, description="The rank of each adapter.")
    alpha: float = Field(16.0, gt=0, description="The adapters' output is scaled by alpha / rank.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on the adapters' input.")
    target_modules: str | list[str] | None = Field(
        None, description="Module names, a pattern, or all-linear. By default every linear layer."
    )


class ModelConfig(Section):
    name: field_types.HubNameOrPath = Field(description="A model on the hub, or a folder.")
    revision: str | None = Field(None, description="A branch, tag or commit on the hub.")
    config: dict[str, Any] = _mapping("Overrides of the model's config.")
    lora: LoraConfig | None = Field(None, description="Train LoRA adapters in place of the whole model.")
    generation: dict[str, Any] = _mapping("GenerationConfig overrides, for tasks that generate text.")


class DataFiles(Section):
    train: field_types.ExistingPath = Field(description="The training rows.")
    validation: field_types.ExistingPath | None = Field(
        None, description="The rows that score the trials. By default a seeded split of the training rows."
    )
    test: field_types.ExistingPath | None = Field(None, description="The rows that score the winner, once.")


class HubData(Section):
    name: field_types.HubNameOrPath = Field(description="A data set on the hub, or a folder.")
    subset: str | None = Field(None, description="The data set's subset, or configuration.")
    revision: str | None = Field(None, description="A branch, tag or commit on the hub.")
    splits: dict[Literal["train", "validation", "test"], str] = _mapping(
        "The data set's own names for train, validation and test."
    )


class DataConfig(Section):
    files: DataFiles | None = Field(None, description="Local files. Give one of files, hub and loader.")
    hub: HubData | None = Field(None, description="A data set on the hub. Give one of files, hub and loader.")
    loader: field_types.Function | None = Field(None, description="A module:function that returns the rows.")
    loader_kwargs: dict[str, Any] = _mapping("Keyword arguments for the loader.")
    columns: dict[str, str] = _mapping("The column for each of the task's roles, where the names differ.")
    max_length: int = Field(128, ge=1, description="Inputs are cut to this many tokens.")
    max_rows: int | None = Field(None, ge=1, description="Train on a seeded sample of this many rows.")
    validation_fraction: float = Field(
        0.1, gt=0, lt=1, description="The share of training rows held out when there is no validation data."
    )
    test_fraction: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="The share held out when there is no test data. By default none, and 0.1 in retrain.",
    )
    seed: int = Field(0, ge=0, le=MAX_SEED, description="Seeds the validation split and the sample.")
    encoding: field_types.Encoding | None = Field(
        None, description="The files' encoding. Detected by default."
    )
    delimiter: field_types.Delimiter | None = Field(
        None, description="One character, or tab. Detected by default."
    )
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark. Detected by default.")
    max_target_length: int = Field(128, ge=1, description="Targets are cut to this many tokens.")
    prefix: str = Field("", description="Text put before every input, such as an instruction.")


class TrainingConfig(Section):
    """The TrainingArguments fields that the config sets are attributes too."""

    model_config = ConfigDict(extra="allow")

    batch_size: int | None = Field(
        32, ge=1, description="Examples per optimizer step, on any hardware. An own Trainer has no default."
    )
    optim_kwargs: dict[str, Any] = _mapping("Keyword arguments for the optimizer.")
    margin: float = Field(0.3, ge=0, description="The dual encoder's additive margin on matching pairs.")
    similarity_scale: float = Field(20.0, gt=0, description="Multiplies the dual encoder's similarities.")


class MetricConfig(Section):
    name: str = _derived("What the sweep optimises. By default the task's first metric.")
    goal: Goal = _derived("By default the metric's natural direction.")
    target: float | None = Field(None, description="The sweep ends as soon as a trial reaches this score.")


class SearchConfig(Section):
    method: Literal["grid", "random", "tpe", "gp"] = _derived(
        "By default grid if every parameter lists its values, else gp; tpe with conditions, random for pbt."
    )
    max_trials: int = _derived("By default 20, or the whole grid.", ge=1, le=MAX_TRIALS)
    seed: int = Field(0, ge=0, le=MAX_SEED, description="Seeds the search's draws.")
    max_minutes: float | None = Field(None, gt=0, description="Running trials are stopped after this time.")
    warm_start: int = Field(
        0, ge=0, description="Begin with this many of the best settings of earlier sweeps."
    )
    learning_rate_scaling: Literal["none", "linear", "sqrt"] = Field(
        "none", description="How the learning rate grows with the batch size."
    )
    reference_batch_size: int = Field(32, ge=1, description="The batch size at which the rate is as written.")
    finalists: int = Field(
        0, ge=0, description="Rerun this many of the best trials, and rank them by their mean."
    )
    finalist_seeds: int = Field(
        3, ge=2, le=100, description="Seeds for each finalist, its first run included."
    )


class SchedulerConfig(Section):
    type: Literal["none", "asha", "median", "pbt"] = _derived("By default none for a grid, else asha.")
    grace_epochs: float = Field(
        1.0, gt=0, description="Epochs before a trial can be stopped, or between pbt's rounds."
    )
    reduction_factor: float = Field(2.0, gt=1, description="ASHA keeps one trial in this many at each rung.")


class MemoryConfig(Section):
    min_batch_size: int = Field(1, ge=1, description="A trial is pruned if fewer rows fit in one pass.")
    limit: field_types.MemoryAmount | None = Field(
        None, description="Memory per device, such as 300MB or 8GiB."
    )
    on_oom: Literal["split", "shrink"] = Field(
        "split", description="split keeps the batch size; shrink lowers it and starts again."
    )
    allow_inexact: bool = Field(False, description="Split a batch even where that changes the gradient.")


class TierConfig(Section):
    cpus: float | None = Field(None, gt=0, description="CPUs for each worker. By default the tier's before.")
    gpus: field_types.GpuShare | None = Field(
        None, ge=0, description="GPUs for each worker. By default the tier's before."
    )
    accelerator: str | None = Field(None, description="Ray's name for a type of GPU, such as A100.")
    memory_limit: field_types.MemoryAmount | None = Field(
        None, description="Takes the place of memory.limit."
    )


class ResourcesConfig(Section):
    cpus: float = Field(1.0, gt=0, description="CPUs for each worker.")
    gpus: field_types.GpuShare | None = Field(
        None,
        ge=0,
        description="A GPU, or a share of one, for each worker. By default 1 if the cluster has any.",
    )
    accelerator: str | None = Field(
        None, description="Ray's name for a type of GPU, such as T4. By default any."
    )
    workers: int = Field(1, ge=1, le=1024, description="Devices over which each trial's batch is spread.")
    tiers: list[TierConfig] = Field(
        default_factory=list,
        description="Larger resources, in the order in which a collapsed trial tries them.",
    )
    max_concurrent: int | None = Field(None, ge=1, description="The most trials that run at once.")


class RecoveryConfig(Section):
    checkpoint_seconds: float = Field(300.0, ge=0, description="The training time between checkpoints.")
    max_restarts: int = Field(3, ge=0, description="How often a trial is restarted after losing its process.")


class RayConfig(Section):
    address: str | None = Field(None, repr=False, description="The Ray cluster to attach to.")


class MlflowConfig(Section):
    tracking_uri: field_types.TrackingUri = _derived(
        "A database or a server. By default MLFLOW_TRACKING_URI, else SQLite under output_dir.", repr=False
    )
    experiment: str = _derived("The MLflow experiment. By default the sweep's name.")


class RetrainConfig(Section):
    model: field_types.RegisteredName | None = Field(
        None, description="The name in MLflow's registry. By default the sweep's name."
    )
    alias: field_types.Alias = Field("champion", description="The alias that marks the model in use.")
    min_improvement: float = Field(0.0, description="The gain over the champion that a promotion needs.")
    floor: float | None = Field(None, description="The worst held-out score that may be promoted.")
    confidence: float = Field(0.95, gt=0, lt=1, description="The level of the gain's bootstrap interval.")
    require_significance: bool = Field(False, description="Promote only if the interval rules out a loss.")
    keep_sweeps: int = Field(3, ge=1, description="How many of the latest sweeps keep their weights.")


class SweepConfig(Section):
    """With the user's own Trainer, `model` and `data` are free-form mappings."""

    name: field_types.FolderName = _derived(
        "The sweep's name. By default the config file's, less its extension."
    )
    task: field_types.TaskName = Field(
        description="A built-in task, or module:function for your own Trainer."
    )
    model: ModelConfig | dict[str, Any] = Field(description="The model to fine-tune.")
    data: DataConfig | dict[str, Any] = Field(description="Where the rows come from, and how to read them.")
    training: TrainingConfig = _section(TrainingConfig, "The batch size, and TrainingArguments fields.")
    parameters: dict[str, Choice | Range] = Field(
        description="What to sweep: a dotted key to {values: [...]} or {min, max, log}. {} runs one trial."
    )
    metric: MetricConfig = _section(MetricConfig, "The validation score that ranks the trials.")
    search: SearchConfig = _section(SearchConfig, "How the trials' values are chosen.")
    scheduler: SchedulerConfig = _section(SchedulerConfig, "How weak trials are stopped early.")
    memory: MemoryConfig = _section(MemoryConfig, "What happens when a batch does not fit.")
    resources: ResourcesConfig = _section(ResourcesConfig, "What each trial gets.")
    recovery: RecoveryConfig = _section(RecoveryConfig, "What happens when a worker or a node is lost.")
    ray: RayConfig = _section(RayConfig, "Where the trials run.")
    mlflow: MlflowConfig = _section(MlflowConfig, "Where the runs are recorded.")
    output_dir: field_types.OutputFolder = Field(
        Path("sweeps"), description="Holds one folder for each sweep."
    )
    storage: field_types.Storage | None = Field(
        None, repr=False, description="A folder or s3:// URI that every node can use. By default output_dir."
    )
    keep_models: int = Field(3, ge=1, description="How many of the best trials keep their weights.")
    tensorboard: bool = Field(False, description="Also write TensorBoard logs.")
    retrain: RetrainConfig = _section(RetrainConfig, "When `retrain` promotes a model, and under what name.")


def as_plain_data(value: Any) -> Any:
    """A checked value as JSON's types."""
    if isinstance(value, DataFiles):
        return {split: path for split, path in value if path}
    if isinstance(value, Section | dict):
        return {name: as_plain_data(item) for name, item in dict(value).items()}
    if isinstance(value, list):
        return [as_plain_data(item) for item in value]
    if isinstance(value, Choice):
        return {"values": as_plain_data(value.values)} | ({"when": value.when} if value.when else {})
    if isinstance(value, Range):
        optional = {name: item for name in ("step", "when") if (item := getattr(value, name))}
        return {"min": value.min, "max": value.max, "log": value.log, **optional}
    return str(value) if isinstance(value, Path) else value

"""Collects the components of a trial's Trainer, from a built-in task or from the user's build function."""

import copy
import json
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, Trainer, TrainingArguments, set_seed

from trials.data.loading import open_split
from trials.data.tokenization import tokenized_splits
from trials.prediction.model_info import loading_options
from trials.spec import Settings, TrialSpec
from trials.tasks import find_task
from trials.tasks.base import Task
from trials.tasks.models.hub_kernels import asks_for_kernels
from trials.tasks.models.labels import labels_of
from trials.tasks.models.lora import with_lora
from trials.tasks.models.pretrained import load_base_model, load_saved, load_tokenizer
from trials.tasks.tokenization.special_tokens import AS_TEXT, as_text_notices, counts_end_tokens
from trials.training.setup import arguments
from trials.training.setup.access_tracking import TrackedSettings
from trials.training.setup.user_script import call_build, find_build

ROWS_SEARCHED = 1000  # for special tokens, by each trial
_DATASET_KEYWORDS = {"train": "train_dataset", "validation": "eval_dataset", "test": "test_dataset"}
_SMOOTHED_OBJECTIVE = (
    "Trainer's validation loss includes label smoothing, so it does not compare trials that differ in "
    "training.label_smoothing_factor. To sweep that, rank by another metric"
)


@dataclass
class TrainerComponents:
    trainer_class: type[Trainer]
    keywords: dict[str, Any]  # These are the Trainer's, but for `args`.
    arguments_class: type[TrainingArguments]
    base_arguments: dict[str, Any]  # The config's `training` goes on top.
    test_dataset: Any = None
    notices: list[str] = field(default_factory=list)
    settings: TrackedSettings | None = None  # The user's build function got these.


def with_batch_size(spec: TrialSpec, batch_size: int | None) -> TrialSpec:
    """Puts the trained batch size in the settings, because a script may derive its schedule from it."""
    if batch_size is None:
        return spec
    training = spec.settings["training"] | {"batch_size": batch_size}
    return replace(spec, settings=Settings({**spec.settings, "training": training}))


def components_for(spec: TrialSpec, for_test: bool, resumed_from: Path | None = None) -> TrainerComponents:
    return (
        custom_components(spec) if spec.splits is None else built_in_components(spec, for_test, resumed_from)
    )


def built_in_components(
    spec: TrialSpec, for_test: bool, resumed_from: Path | None = None
) -> TrainerComponents:
    """Loads the task's data and model. The test takes the saved folder, with its labels and tokenizer."""
    assert spec.splits is not None
    if for_test:
        seed(spec)
        options = loading_options(spec.model_dir) | {"use_kernels": asks_for_kernels(spec.settings)}
        task, model = load_saved(find_task(spec.task), spec.settings, spec.model_dir, **options)
        # Kernels are chosen for the device at each change of mode, so Trainer's `eval()` must be one.
        model.train()
    else:
        task, model = _task_to_train(spec, spec.splits.labels, resumed_from)
        if task.tokenizer.init_kwargs[AS_TEXT]:
            columns = open_split(spec.splits, "train")[:ROWS_SEARCHED]
            task.notices += as_text_notices(task.tokenizer, chain(*columns.values()))
    task.objective = spec.metric
    rows = tokenized_splits(
        spec.splits, ("validation", "test") if for_test else ("train", "validation"), task
    )
    data = {_DATASET_KEYWORDS[name]: each for name, each in rows.items()}
    given = {"model": model, "processing_class": task.tokenizer, "compute_metrics": task.compute_metrics}
    given |= data | task.trainer_keywords(model)
    base = arguments.BUILT_IN_DEFAULTS | given.pop("args", {})
    return _assemble(given, given.pop("arguments_class", TrainingArguments), base, notices=task.notices)


def _task_to_train(spec: TrialSpec, labels: list[str], resumed_from: Path | None) -> tuple[Task, Any]:
    settings = spec.settings
    # Adapters that were checkpointed without a config have the data's own order.
    if labels and resumed_from and (config := resumed_from / "config.json").exists():
        labels = labels_of(PreTrainedConfig(id2label=json.loads(config.read_bytes()).get("id2label")))
    task = find_task(spec.task)(settings, load_tokenizer(settings), labels)
    task.prepare_tokenizer(task.tokenizer, settings)
    seed(spec)
    model = load_base_model(task, is_resumed=resumed_from is not None, use_cpu=not spec.gpus)
    wants_tokens = (settings.get("model.tokenizer") or {}).get("split_special_tokens") is False
    task.tokenizer.init_kwargs[AS_TEXT] = counts_end_tokens(model) and not wants_tokens
    return task, with_lora(model, task, resumed_from) if settings.get("model.lora") else model


def custom_components(spec: TrialSpec) -> TrainerComponents:
    seed(spec)  # A module may use random numbers as it is imported.
    with arguments.recording():
        build = find_build(spec.task, spec.code_folder)
    seed(spec)
    settings = TrackedSettings(copy.deepcopy(dict(spec.settings)))
    if isinstance(spec.settings.get("model.kernels"), bool):
        settings.read.add("model.kernels")  # The job applies it.
    with arguments.recording():
        given = call_build(spec.task, build, settings)
    args, training = given.pop("args", None), spec.settings["training"]
    notices = smoothing_notices(spec)
    if args is None:
        return _assemble(
            given, TrainingArguments, arguments.BUILT_IN_DEFAULTS, notices=notices, settings=settings
        )
    base, notices = arguments.chosen_fields(args, training), notices + arguments.notices(vars(args), training)
    return _assemble(given, type(args), base, notices=notices, settings=settings)


def smoothing_notices(spec: TrialSpec) -> list[str]:
    is_smoothed = spec.metric == "loss" and spec.settings.get("training.label_smoothing_factor")
    return [_SMOOTHED_OBJECTIVE] if is_smoothed else []


def _assemble(given: dict[str, Any], arguments_class: Any, base: Any, **others: Any) -> TrainerComponents:
    trainer_class, test_dataset = given.pop("trainer_class", Trainer), given.pop("test_dataset", None)
    return TrainerComponents(trainer_class, given, arguments_class, base, test_dataset, **others)


def seed(spec: TrialSpec) -> None:
    """Seeds before the model and its new head are made, as Trainer does so only afterwards."""
    set_seed(spec.settings.get("training.seed", TrainingArguments.seed))

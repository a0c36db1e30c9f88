"""Collects the components of a trial's Trainer, from a built-in task or from the user's build function."""

import copy
from dataclasses import dataclass, field
from typing import Any

from transformers import Trainer, TrainingArguments, set_seed

from trials.data.tokenization import tokenized_split
from trials.spec import TrialSpec
from trials.tasks import find_task
from trials.tasks.models.hub_kernels import asks_for_kernels
from trials.tasks.models.lora import with_lora
from trials.tasks.models.pretrained import load_base_model, load_tokenizer
from trials.training.setup import arguments
from trials.training.setup.access_tracking import TrackedSettings
from trials.training.setup.user_script import call_build, find_build


@dataclass
class TrainerComponents:
    trainer_class: type[Trainer]
    keywords: dict[str, Any]  # These are the Trainer's, but for `args`.
    arguments_class: type[TrainingArguments]
    base_arguments: dict[str, Any]  # The config's `training` goes on top.
    test_dataset: Any = None
    notices: list[str] = field(default_factory=list)
    settings: TrackedSettings | None = None  # The user's build function got these.


def built_in_components(spec: TrialSpec, for_test: bool) -> TrainerComponents:
    """Loads the task's data and model. The test takes the saved model, so that the score is the folder's."""
    assert spec.splits is not None
    settings = spec.settings
    task = find_task(spec.task)(settings, load_tokenizer(settings), spec.splits.labels)
    names = {"eval_dataset": "test"} if for_test else {"train_dataset": "train", "eval_dataset": "validation"}
    data = {key: tokenized_split(spec.splits, name, task) for key, name in names.items()}
    _seed(spec)
    if for_test:
        # Kernels are chosen for the device at each change of mode, so Trainer's `eval()` must be one.
        model = task.load_model(str(spec.model_dir), use_kernels=asks_for_kernels(settings)).train()
    else:
        model = load_base_model(task)
        if settings.get("model.lora"):
            model = with_lora(model, settings["model.lora"], task.peft_task)
    given = {"model": model, "processing_class": task.tokenizer, "compute_metrics": task.compute_metrics}
    given |= (
        data | task.trainer_keywords(model) | {"test_dataset": data["eval_dataset"] if for_test else None}
    )
    return _assemble(given, TrainingArguments, arguments.BUILT_IN_DEFAULTS | given.pop("args", {}))


def custom_components(spec: TrialSpec) -> TrainerComponents:
    _seed(spec)  # A module may use random numbers as it is imported.
    build = find_build(spec.task, spec.code_folder)
    _seed(spec)
    settings = TrackedSettings(copy.deepcopy(dict(spec.settings)))
    if isinstance(spec.settings.get("model.kernels"), bool):
        settings.read.add("model.kernels")  # The job applies it.
    given = call_build(spec.task, build, settings)
    args, training = given.pop("args", None), spec.settings["training"]
    if args is None:
        return _assemble(given, TrainingArguments, arguments.BUILT_IN_DEFAULTS, settings=settings)
    base, notices = arguments.chosen_fields(args, training), arguments.notices(args, training)
    return _assemble(given, type(args), base, notices=notices, settings=settings)


def _assemble(given: dict[str, Any], arguments_class: Any, base: Any, **others: Any) -> TrainerComponents:
    trainer_class, test_dataset = given.pop("trainer_class", Trainer), given.pop("test_dataset", None)
    return TrainerComponents(trainer_class, given, arguments_class, base, test_dataset, **others)


def _seed(spec: TrialSpec) -> None:
    """Seeds before the model and its new head are made, as Trainer does so only afterwards."""
    set_seed(spec.settings.get("training.seed", TrainingArguments.seed))

"""The parts of a trial's Trainer, from a built-in task or from the user's own function."""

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
    keywords: dict[str, Any]  # the Trainer's, but for `args`
    arguments_class: type[TrainingArguments]
    base_arguments: dict[str, Any]  # the config's `training` goes on top
    test_dataset: Any = None
    notices: list[str] = field(default_factory=list)
    settings: TrackedSettings | None = None  # as the user's own function got them


def built_in_components(spec: TrialSpec, for_test: bool) -> TrainerComponents:
    """For the test, the model is the saved one, so that the score is the folder's."""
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
    given = {"model": model, "processing_class": task.tokenizer, **data, **task.trainer_parts(model)}
    if for_test:
        given["test_dataset"] = given["eval_dataset"]
    base = arguments.BUILT_IN_DEFAULTS | given.pop("args", {})
    return _assemble(given, TrainingArguments, base, [])


def custom_components(spec: TrialSpec) -> TrainerComponents:
    _seed(spec)  # a module may draw as it is imported
    build = find_build(spec.task, spec.code_folder)
    _seed(spec)
    settings = TrackedSettings(copy.deepcopy(dict(spec.settings)))
    if isinstance(spec.settings.get("model.kernels"), bool):
        settings.read.add("model.kernels")  # The job applies it.
    given = call_build(spec.task, build, settings)
    args = given.pop("args", None)
    if args is None:
        parts = _assemble(given, TrainingArguments, arguments.BUILT_IN_DEFAULTS, [])
    else:
        training = spec.settings["training"]
        base = arguments.chosen_fields(args, training)
        parts = _assemble(given, type(args), base, arguments.notices(args, training))
    parts.settings = settings
    return parts


def _assemble(
    given: dict[str, Any], arguments_class: Any, base: dict[str, Any], notices: list[str]
) -> TrainerComponents:
    trainer_class, test_dataset = given.pop("trainer_class", Trainer), given.pop("test_dataset", None)
    return TrainerComponents(trainer_class, given, arguments_class, base, test_dataset, notices)


def _seed(spec: TrialSpec) -> None:
    """Trainer seeds only after the model, with its new head, has been made."""
    set_seed(spec.settings.get("training.seed", TrainingArguments.seed))

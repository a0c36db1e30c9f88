"""Tries what a trial will do with its model, its arguments and the user's code, without training."""

import hashlib
import tempfile
from collections.abc import Container
from pathlib import Path
from typing import Any

from trials.errors import InputError, SettingError, suggestion
from trials.prediction.model_info import fingerprint
from trials.spec import Settings
from trials.tasks import find_task, is_custom_trainer

# `from_pretrained` takes these itself, beside the config's own keys.
_LOADING_OPTIONS = ("dtype", "attn_implementation", "trust_remote_code")
_NEEDS_THE_DEVICE = ("bf16", "fp16", "tf32", "bf16_full_eval", "fp16_full_eval", "torch_compile")
_SET_BY_THE_TASK = ("num_labels", "id2label", "label2id", "problem_type")


def check_code(task: str, settings: Settings, code_folder: str) -> None:
    from trials.training.setup.optimizers import find_optimizer
    from trials.training.setup.user_script import find_build

    try:
        if is_custom_trainer(task):
            find_build(task, code_folder)
    except InputError as error:
        raise SettingError("task", str(error)) from None
    try:
        find_optimizer(settings.get("training.optim"), code_folder)
    except InputError as error:
        raise SettingError("training.optim", str(error)) from None


def check_arguments(training: dict[str, Any]) -> None:
    from transformers import TrainingArguments

    from trials.training.setup.arguments import BUILT_IN_DEFAULTS, merge_arguments

    # The head node may lack the workers' GPUs.
    training = {key: value for key, value in training.items() if key not in ("optim", *_NEEDS_THE_DEVICE)}
    try:
        merge_arguments(TrainingArguments, BUILT_IN_DEFAULTS, training, Path(tempfile.gettempdir()), False)
    except (ValueError, TypeError) as error:
        raise SettingError("training", f"transformers refuses these settings: {_one_line(error)}") from None


def check_model(task: str, settings: Settings) -> str:
    """Returns the model's fingerprint: its commit on the Hub, or a hash of its folder."""
    from transformers import AutoConfig
    from transformers.utils import cached_file

    from trials.tasks.models.pretrained import load_tokenizer

    name, revision = settings["model.name"], settings.get("model.revision") or "main"
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        load_tokenizer(settings)
        folder = Path(cached_file(name, "config.json", revision=revision) or "").parent
    except Exception as error:
        raise SettingError(
            "model.name",
            f"cannot load {name}: {_one_line(error)} Check the name, the connection and HF_TOKEN, "
            "or give a folder that holds the model and its tokenizer",
        ) from None
    _check_overrides(settings, config)
    find_task(task).check_model(config, settings)
    return _hash_folder(folder) if Path(name).is_dir() else folder.name


def _check_overrides(settings: Settings, config: Any) -> None:
    name, known = settings["model.name"], [*config.to_dict(), *config.attribute_map, *_LOADING_OPTIONS]
    for key in settings["model.config"]:
        if key in _SET_BY_THE_TASK:
            raise SettingError(f"model.config.{key}", "the task sets this from the data. Remove it")
        if key not in known and not hasattr(config, key):
            problem = f"the config of {name} has no such key. {suggestion(key, known)}"
            raise SettingError(f"model.config.{key}", problem)
    positions = getattr(config, "max_position_embeddings", None)
    positions = settings["model.config"].get("max_position_embeddings", positions)
    if positions and 0 < positions < settings["data.max_length"]:
        raise SettingError("data.max_length", f"{name} takes at most {positions} tokens. Lower it to that")


def idle_settings(task: str, training: dict[str, Any], swept: Container[str]) -> dict[str, str]:
    """Returns a warning for each key that is set, and that a built-in task or its other settings ignore."""
    causes = {}
    if training.get("lr_scheduler_type") == "constant":
        causes["warmup_steps"] = "lr_scheduler_type: constant. Use constant_with_warmup"
    if training.get("optim") in ("sgd", "adagrad", "rmsprop", "adafactor"):
        causes |= dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"), f"optim: {training['optim']}")
    return {
        f"training.{name}": f"this has no effect with {cause}"
        for name, cause in (causes | find_task(task).ignored_arguments).items()
        if training.get(name) or f"training.{name}" in swept
    }


def file_fingerprint(name: str) -> str:
    """Hashes what a custom Trainer's `data.files` names, which need not be on this node."""
    path = Path(name)
    if not (path.is_absolute() and path.exists()):
        return name
    if not path.is_file():
        return _hash_folder(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _hash_folder(folder: Path) -> str:
    return fingerprint(each for each in folder.iterdir() if each.is_file() and each.name[0] != ".")[:16]


def _one_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ") + "."

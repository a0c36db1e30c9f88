"""Tries what a trial will do with its model, its arguments and the user's code, without training."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

from orchestrator.config.loader import LoadedConfig
from trials.errors import InputError, suggestion
from trials.spec import Settings
from trials.tasks import is_custom_trainer

# `from_pretrained` takes these itself, beside the config's own keys.
_LOADING_OPTIONS = ("dtype", "attn_implementation", "trust_remote_code")
_NEEDS_THE_DEVICE = ("bf16", "fp16", "tf32", "bf16_full_eval", "fp16_full_eval", "torch_compile")
_TASKS_OWN = ("num_labels", "id2label", "label2id", "problem_type")


def check_code(loaded: LoadedConfig, settings: Settings) -> None:
    from trials.training.setup.optimizers import find_optimizer
    from trials.training.setup.user_script import find_build

    task, folder = loaded.config.task, str(loaded.path.parent)
    try:
        if is_custom_trainer(task):
            find_build(task, folder)
    except InputError as error:
        raise loaded.error("task", str(error)) from None
    try:
        find_optimizer(settings.get("training.optim"), folder)
    except InputError as error:
        raise loaded.error("training.optim", str(error)) from None


def check_arguments(loaded: LoadedConfig, settings: Settings) -> None:
    from transformers import TrainingArguments

    from trials.training.setup.arguments import BUILT_IN_DEFAULTS, merge_arguments

    # The head node may lack the workers' GPUs.
    training = {
        key: value for key, value in settings["training"].items() if key not in ("optim", *_NEEDS_THE_DEVICE)
    }
    try:
        merge_arguments(TrainingArguments, BUILT_IN_DEFAULTS, training, Path(tempfile.gettempdir()), False)
    except (ValueError, TypeError) as error:
        raise loaded.error("training", f"transformers refuses these settings: {_one_line(error)}") from None


def check_model(loaded: LoadedConfig, settings: Settings) -> str:
    """Gives the model's fingerprint: its commit on the hub, or a hash of its folder."""
    from transformers import AutoConfig
    from transformers.utils import cached_file

    from trials.tasks.models.pretrained import load_tokenizer

    name, revision = settings["model.name"], settings.get("model.revision") or "main"
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        load_tokenizer(settings)
        folder = Path(cached_file(name, "config.json", revision=revision) or "").parent
    except Exception as error:
        raise loaded.error(
            "model.name",
            f"cannot load {name}: {_one_line(error)} Check the name, the connection and HF_TOKEN, "
            "or give a folder that holds the model and its tokenizer",
        ) from None
    _check_overrides(loaded, settings, config)
    _check_architecture(loaded, settings, config)
    return _hash_files(folder) if Path(name).is_dir() else folder.name


def _check_overrides(loaded: LoadedConfig, settings: Settings, config: Any) -> None:
    known = [*config.to_dict(), *config.attribute_map, *_LOADING_OPTIONS]
    for key in settings["model.config"]:
        if key in _TASKS_OWN:
            raise loaded.error(f"model.config.{key}", "the task sets this from the data. Remove it")
        if key not in known and not hasattr(config, key):
            message = f"the config of {settings['model.name']} has no such key. {suggestion(key, known)}"
            raise loaded.error(f"model.config.{key}", message)
    positions = getattr(config, "max_position_embeddings", None)
    positions = settings["model.config"].get("max_position_embeddings", positions)
    if positions and 0 < positions < settings["data.max_length"]:
        raise loaded.error(
            "data.max_length", f"{settings['model.name']} takes at most {positions} tokens. Lower it to that"
        )


def _check_architecture(loaded: LoadedConfig, settings: Settings, config: Any) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    task, name = loaded.config.task, settings["model.name"]
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder
    is_decoder = settings["model.config"].get("is_decoder", getattr(config, "is_decoder", False))
    if task == "causal-lm" and is_encoder and not is_decoder:
        raise loaded.error(
            "model.name",
            f"{name} is an encoder, and would see the tokens that it must predict. "
            "Choose a decoder, or set model.config.is_decoder: true",
        )
    if task in ("text-classification", "text-regression") and config.model_type == "xlnet":
        raise loaded.error(
            "model.name",
            "XLNet's head needs left padding, and this task pads on the right. Use your own Trainer",
        )


def idle_settings(loaded: LoadedConfig, settings: Settings) -> list[str]:
    """Warnings of keys that are set, and that a built-in task's other settings make it ignore."""
    training = settings["training"]
    causes = {}
    if training.get("lr_scheduler_type") == "constant":
        causes["warmup_steps"] = "lr_scheduler_type: constant. Use constant_with_warmup"
    if training.get("optim") in ("sgd", "adagrad", "rmsprop", "adafactor"):
        causes |= dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"), f"optim: {training['optim']}")
    if loaded.config.task == "dual-encoder":
        causes["label_smoothing_factor"] = "a dual encoder"
    return [
        str(loaded.error(f"training.{key}", f"this has no effect with {cause}"))
        for key, cause in causes.items()
        if training.get(key) or f"training.{key}" in loaded.config.parameters
    ]


def file_fingerprint(name: str) -> str:
    """Of what an own Trainer's `data.files` names, which need not be on this node."""
    path = Path(name)
    if not (path.is_absolute() and path.exists()):
        return name
    if not path.is_file():
        return _hash_files(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _hash_files(folder: Path) -> str:
    combined = hashlib.sha256()
    for path in sorted(each for each in folder.iterdir() if each.is_file() and not each.name.startswith(".")):
        with path.open("rb") as file:
            combined.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return combined.hexdigest()[:16]


def _one_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ") + "."

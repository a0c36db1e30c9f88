"""Loads the tokenizer and the model that a built-in task starts from, or that a trial has saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from trials.errors import InputError
from trials.spec import LABEL_KINDS, Settings
from trials.tasks.base import Task
from trials.tasks.models.hub_kernels import asks_for_kernels
from trials.tasks.models.labels import kept_head_notices, kept_labels, labels_of, listed
from trials.tasks.models.quantized import (
    dequantize_head,
    four_bit_config,
    new_layers_unquantized,
    quantized_layers,
    raising_out_of_memory,
)


def source_options(settings: Settings) -> dict[str, Any]:
    """Returns what every load of the base model takes. Left unset, the trust would be asked for on stdin."""
    return {
        "revision": settings.get("model.revision") or "main",
        "trust_remote_code": settings["model.config"].get("trust_remote_code") is True,
    }


def load_config(settings: Settings, **overrides: Any) -> Any:
    return transformers.AutoConfig.from_pretrained(
        settings["model.name"], **source_options(settings) | overrides
    )


def load_tokenizer(settings: Settings) -> Any:
    options = settings.get("model.tokenizer") or {}
    tokenizer = open_tokenizer(settings["model.name"], **source_options(settings) | options)
    # The winner saves it, so that `truncation=True` truncates texts as they were for its score.
    tokenizer.model_max_length = settings["data.max_length"]
    return tokenizer


def open_tokenizer(source: str | Path, **options: Any) -> Any:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, **options)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes one up without files.
        raise InputError(f"{source}: it has no tokenizer. Save one there with tokenizer.save_pretrained")
    if tokenizer.pad_token is None:  # GPT-2 and Llama have none.
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = "right"  # Only right padding can be trimmed without moving positions.
    return tokenizer


def load_base_model(task: Task, is_resumed: bool = False, use_cpu: bool = False) -> Any:
    """Loads the model to train. If its head knows the task's labels, the task takes their order.

    A resumed task already has the order of its checkpoint, whose head will replace this one.
    """
    settings, labels = task.settings, task.labels
    config = load_config(settings) if labels and not is_resumed else None
    has_head = config is not None and _has_head(task, config)
    kept = kept_labels(config, labels) if has_head else None
    task.labels = kept or labels
    # A checkpoint's own dtype is often 16 bits, in which small updates are lost. A frozen base gets none.
    dtype = "bfloat16" if settings.get("model.lora") and settings.get("training.bf16") else "float32"
    options = {"dtype": dtype, **settings["model.config"], "use_kernels": asks_for_kernels(settings)}
    if quantizes := bool(settings.get("model.quantization")):
        options["quantization_config"] = four_bit_config(settings, load_config(settings), options["dtype"])
    if use_cpu:  # A quantized model would load onto any GPU in sight, and Trainer does not move it.
        options["device_map"] = "cpu"

    def load(lacking: Sequence[str] = ()) -> Any:
        with new_layers_unquantized(quantizes, lacking), raising_out_of_memory():
            return task.load_model(settings["model.name"], **options | source_options(settings))

    model = load()
    if new := [name for name in quantized_layers(model) if f"{name}.weight" in task.new_weights]:
        del model  # The device need not hold both.
        model = load(new)  # Only loading could show that the checkpoint lacks them.
    dequantize_head(model)
    if labels and is_resumed and getattr(model, "is_quantized", False):
        _replace_head(task, model)  # It must have the shape of the trial's own.
    # A classifier finds each row's last token by the pad that the collator adds.
    if getattr(model.config, "pad_token_id", None) is None or settings.get("model.tokenizer.pad_token"):
        model.config.pad_token_id = task.tokenizer.pad_token_id
    if kept:
        task.notices += kept_head_notices(config, kept, labels)
    elif config and (_replace_head(task, model) or has_head):
        others = listed(labels_of(config))
        task.notices.append(f"the base model's head is for other labels ({others}), so it is made anew")
        return model
    if task.new_weights and not is_resumed:
        layers = listed(list(dict.fromkeys(name.rpartition(".")[0] or name for name in task.new_weights)))
        task.notices.append(f"these layers are made anew, as the base model has none that fit: {layers}")
    return model


def load_saved(
    task_class: type[Task], settings: Settings, folder: Path, trust_remote_code: bool, **options: Any
) -> tuple[Task, Any]:
    """Loads a trial's model for scoring, with the labels and the tokenizer that it saved."""
    trust = {"trust_remote_code": trust_remote_code}
    has_labels = task_class.roles[-1].kind in LABEL_KINDS
    labels = labels_of(transformers.AutoConfig.from_pretrained(folder, **trust)) if has_labels else []
    task = task_class(settings, open_tokenizer(folder, **trust), labels)
    return task, task.load_model(str(folder), **trust, **options)


def _has_head(task: Task, config: Any) -> bool:
    """A tagger's head would load into a classifier, and a bare encoder's config lists two labels too."""
    architecture = (config.architectures or [""])[0]
    has_named_labels = not labels_of(config)[0].startswith("LABEL_")
    is_users_class = not hasattr(transformers, architecture)
    return task.recognises(architecture, config.to_dict()) or (is_users_class and has_named_labels)


def _replace_head(task: Task, model: Any) -> bool:
    """Initialises the output layer anew if it was loaded from the checkpoint, and says whether it was."""
    body = set(model.base_model.modules())
    layers = [
        (module not in body, at, name, module)
        for at, (name, module) in enumerate(model.named_modules())
        if isinstance(module, torch.nn.Linear) and module.out_features == len(task.labels)
    ]
    if not layers:
        raise InputError(
            "model.name: its head has no linear layer to train for the labels. Use a custom Trainer"
        )
    *_, name, layer = max(layers)
    if f"{name}.weight" in task.new_weights:
        return False
    # In a quantized model the loaded weights may even have another shape.
    weight = layer.weight.new_empty(layer.out_features, layer.in_features)
    layer.weight = torch.nn.Parameter(weight.normal_(std=getattr(model.config, "initializer_range", 0.02)))
    if layer.bias is not None:
        layer.bias = torch.nn.Parameter(weight.new_zeros(layer.out_features))
    task.new_weights += [each for each, _ in layer.named_parameters(name)]
    return True

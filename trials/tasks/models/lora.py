"""Adds LoRA adapters to a model through PEFT, and merges them back."""

import copy
import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from trials.errors import InputError
from trials.spec import LABEL_KINDS
from trials.tasks.base import Task
from trials.tasks.models.quantized import dequantize_with_adapters, prepare_for_adapters


def with_lora(model: Any, task: Task, resumed_from: Path | None = None) -> Any:
    """Wraps a model that the task has loaded. A resumed trial trains the layers that its checkpoint holds."""
    from peft import LoraConfig, get_peft_model

    lora = task.settings["model.lora"]
    if resumed_from is None:
        whole = _trained_whole(model, task)
    else:
        whole = json.loads((resumed_from / "adapter_config.json").read_bytes())["modules_to_save"]
    if getattr(model, "is_quantized", False):
        prepare_for_adapters(model)
    config = LoraConfig(
        task_type=task.peft_task,
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=lora["target_modules"] or "all-linear",
        modules_to_save=whole or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),  # GPT-2 has them.
    )
    dtype = model.dtype
    try:
        wrapped = get_peft_model(model, config)  # It makes the adapters float32.
    except ValueError as error:
        if not lora["target_modules"]:
            raise
        layers = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D))
        names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        raise InputError(
            f"model.lora.target_modules: {lora['target_modules']!r} does not select layers that take "
            f"adapters. List some of {names}, or write all-linear"
        ) from error
    if dtype != torch.float32:
        _train_whole_layers_in_float32(wrapped, dtype)
    return wrapped


def _trained_whole(model: Any, task: Task) -> list[str]:
    """Returns the outermost modules that hold a new weight, or are part of a head for labels or a score."""
    names, body = set(), model.base_model
    for weight in task.new_weights:
        if model.get_submodule(owner := weight.rpartition(".")[0]) in (model, body):
            raise InputError(f"model.lora: the base model lacks {weight}, which PEFT cannot train. Remove it")
        names.add(owner)
    if task.roles[-1].kind in (*LABEL_KINDS, "number") and body is not model:
        names |= {
            name for name, part in model.named_children() if part is not body and list(part.parameters())
        }
    return sorted(name for name in names if not any(name.startswith(f"{outer}.") for outer in names))


def _train_whole_layers_in_float32(model: Any, dtype: torch.dtype) -> None:
    """Casts around each such layer too, because `generate` runs the 16-bit base outside autocast."""
    from peft.utils import ModulesToSaveWrapper

    def cast(value: Any, to: torch.dtype) -> Any:
        return value.to(to) if torch.is_tensor(value) and value.is_floating_point() else value

    for wrapper in model.modules():
        if isinstance(wrapper, ModulesToSaveWrapper):
            layer = wrapper.modules_to_save["default"].float()
            layer.register_forward_pre_hook(lambda _, args: tuple(cast(each, torch.float32) for each in args))
            layer.register_forward_hook(lambda _, args, output: cast(output, dtype))


def merge(model: Any) -> Any:
    """Folds the adapters into the base, in place, and returns that plain model on the host.

    It is in float32, because 16 bits would round away an update that is small beside its weight.
    """
    base = model.get_base_model()
    was_tied = getattr(base.config, "tie_word_embeddings", None)
    dequantize_with_adapters(base)
    model.to("cpu", torch.float32)
    is_untied = _untie_if_changed(model)
    merged = model.merge_and_unload()
    if getattr(merged, "is_quantized", False):
        merged.hf_quantizer.remove_quantization_config(merged)
    if was_tied is not None:
        # In T5's family the key also scales the outputs. Loading never ties weights that differ.
        merged.config.tie_word_embeddings = was_tied and (not is_untied or merged.config.is_encoder_decoder)
    return merged


def _untie_if_changed(model: Any) -> bool:
    """Gives each layer its own weights if training has changed one use of a tied weight, and not the rest."""
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    changed: list[Any] = [
        each for each in model.modules() if isinstance(each, LoraLayer | ModulesToSaveWrapper)
    ]
    tied = [each for each in changed if any(uses[weight] > 1 for weight in each.parameters())]
    if not tied:
        return False
    for layer in tied:
        if isinstance(layer, LoraLayer):
            layer.base_layer = copy.deepcopy(layer.base_layer)
    seen = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, name, nn.Parameter(weight.detach().clone(), False))
            seen.add(weight)
    return True

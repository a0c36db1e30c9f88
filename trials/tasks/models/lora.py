"""Adds LoRA adapters to a model through PEFT, and merges them back."""

import copy
import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from trials.errors import InputError
from trials.tasks.base import Task
from trials.tasks.models.quantized import dequantized_layers, prepare_for_adapters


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
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        if not lora["target_modules"]:
            raise
        layers = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D))
        names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        raise InputError(
            f"model.lora.target_modules: {lora['target_modules']!r} does not select layers that take "
            f"adapters. List some of {names}, or write all-linear"
        ) from error


def _trained_whole(model: Any, task: Task) -> list[str]:
    """Returns the outermost modules that hold a new weight, or are part of a head for labels or a score."""
    names, body = set(), model.base_model
    for weight in task.new_weights:
        if model.get_submodule(owner := weight.rpartition(".")[0]) in (model, body):
            raise InputError(f"model.lora: the base model lacks {weight}, which PEFT cannot train. Remove it")
        names.add(owner)
    if task.roles[-1].kind in ("class", "classes", "number", "tags") and body is not model:
        names |= {
            name for name, part in model.named_children() if part is not body and list(part.parameters())
        }
    return sorted(name for name in names if not any(name.startswith(f"{outer}.") for outer in names))


def merged_copy(model: Any) -> Any:
    """Returns a plain model with the adapters folded in. It is made on the host, and training goes on."""
    return begin_merging(model)()


def begin_merging(model: Any) -> Callable[[], Any]:
    """Copies the model to the host, and returns the merge of that copy, which may run in another thread."""
    base = model.get_base_model()
    on_host = dequantized_layers(base)
    for tensor in chain(model.parameters(), model.buffers()):
        values = tensor.detach().as_subclass(torch.Tensor).to("cpu", copy=True)
        on_host[id(tensor)] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
    return partial(_merged, copy.deepcopy(model, on_host), base)


def _merged(twin: Any, base: Any) -> Any:
    is_untied = _untie_if_changed(twin)
    merged = twin.merge_and_unload()
    if getattr(base, "is_quantized", False):
        merged.hf_quantizer.remove_quantization_config(merged)
    if hasattr(base.config, "tie_word_embeddings"):
        # In T5's family the key also scales the outputs. Loading never ties weights that differ.
        stays = not is_untied or base.config.is_encoder_decoder
        merged.config.tie_word_embeddings = base.config.tie_word_embeddings and stays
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

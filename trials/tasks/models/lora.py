"""Adds LoRA adapters to a model through PEFT, and merges them back."""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from trials.errors import InputError

# These are trained whole. PEFT would fail on a tagger's head under all-linear, and freeze T5's and BART's.
_HEADS = ("classifier", "pre_classifier", "score", "classification_head")


def with_lora(model: Any, lora: Mapping[str, Any], peft_task: str) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type=peft_task,
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=lora["target_modules"] or "all-linear",
        modules_to_save=[name for name in _HEADS if hasattr(model, name)] or None,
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


def merged_copy(model: Any) -> Any:
    """Returns a plain model with the adapters folded in. It is made on the host, and training goes on."""
    on_host: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        values = tensor.detach().to("cpu", copy=True)
        on_host[id(tensor)] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
    return copy.deepcopy(model, on_host).merge_and_unload()

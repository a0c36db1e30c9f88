"""LoRA through PEFT."""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch import nn


def with_lora(model: Any, lora: Mapping[str, Any], peft_task: str) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type=peft_task,
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=lora["target_modules"] or "all-linear",
    )
    return get_peft_model(model, config)


def merged_copy(model: Any) -> Any:
    """The plain model with the adapters folded in. It is made on the host, and training goes on unchanged."""
    on_host: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        values = tensor.detach().to("cpu", copy=True)
        on_host[id(tensor)] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
    return copy.deepcopy(model, on_host).merge_and_unload()

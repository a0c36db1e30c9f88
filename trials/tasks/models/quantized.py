"""Loads a checkpoint that bitsandbytes has quantized, and turns its layers into plain ones."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

from trials.batching.patching import replaced
from trials.errors import InputError


@contextmanager
def new_layers_unquantized() -> Iterator[None]:
    """Has `from_pretrained` quantize only what the checkpoint did. It cannot initialise a quantized head."""
    choose = staticmethod(_plain_layers)
    name = "get_modules_to_not_convert"
    with replaced(Bnb4BitHfQuantizer, name, choose), replaced(Bnb8BitHfQuantizer, name, choose):
        yield


def _plain_layers(model: Any, *args: Any, **options: Any) -> list[str]:
    saved_class = getattr(transformers, (model.config.architectures or [""])[0], type(model))
    with torch.device("meta"):
        saved = saved_class(copy.deepcopy(model.config))
    # A head may hold the body under a prefix, or be absent.
    known = {name.removeprefix(f"{saved.base_model_prefix}.") for name, _ in saved.named_modules()}
    new = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and name.removeprefix(f"{model.base_model_prefix}.") not in known
    ]
    return HfQuantizer.get_modules_to_not_convert(saved, *args, **options) + new


def prepare_for_adapters(model: Any) -> None:
    if model.quantization_method != "bitsandbytes":
        raise InputError("model.name: adapters merge only into weights that are plain or from bitsandbytes")
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # Evaluation would repack the weights in place, for a kernel that has no gradient.
            layer.support_avx512bf16_for_cpu = False


def dequantize_head(model: Any) -> None:
    """Makes the layers outside the body plain, so that they can be trained whole."""
    body = set(model.base_model.modules())
    for name, layer in _quantized_layers(model).items():
        if layer not in body:
            model.set_submodule(name, _plain(layer, 0, model.dtype, layer.weight.device))


def dequantized_layers(model: Any) -> dict[int, Any]:
    """Maps each quantized layer's id to a plain layer, as quantizing again would round its adapter away."""
    from peft.tuners.lora import LoraLayer

    adapters: dict[Any, Any] = {
        each.base_layer: each for each in model.modules() if isinstance(each, LoraLayer)
    }
    plain_layers = {}
    for layer in _quantized_layers(model).values():
        delta = adapters[layer].get_delta_weight("default") if layer in adapters else 0
        plain_layers[id(adapters.get(layer, layer))] = _plain(layer, delta, model.dtype, "cpu")
    return plain_layers


def _quantized_layers(model: Any) -> dict[str, Any]:
    if getattr(model, "quantization_method", None) != "bitsandbytes":
        return {}
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    return {name: each for name, each in model.named_modules() if isinstance(each, Linear4bit | Linear8bitLt)}


@torch.no_grad()
def _plain(layer: Any, delta: Any, dtype: torch.dtype, device: Any) -> nn.Linear:
    from peft.utils.integrations import dequantize_bnb_weight

    weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None)).float() + delta
    plain = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, device="meta")
    for name, values in {
        "weight": weight.T if layer.source_cls is Conv1D else weight,
        "bias": layer.bias,
    }.items():
        if values is not None:
            setattr(plain, name, nn.Parameter(values.to(device, dtype, copy=True).contiguous()))
    return plain

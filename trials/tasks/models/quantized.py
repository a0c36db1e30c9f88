"""Loads a model that is quantized by bitsandbytes, and turns its layers into plain ones."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

from trials.batching.memory import oom
from trials.batching.patching import replaced
from trials.errors import InputError
from trials.spec import Settings


def four_bit_config(settings: Settings, config: Any, dtype: Any) -> Any:
    """Returns the quantization of QLoRA, for a base model with this config that is loaded in `dtype`."""
    if not settings.get("model.lora"):
        raise InputError("model.quantization: only adapters can train on a 4-bit model. Set model.lora")
    if getattr(config, "quantization_config", None):
        raise InputError("model.quantization: the base model is quantized already. Remove this key")
    if settings.get("training.bf16") or settings.get("training.fp16"):
        dtype = "bfloat16" if settings.get("training.bf16") else "float16"
    elif dtype == "auto":
        dtype = config.dtype
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )


@contextmanager
def raising_out_of_memory() -> Iterator[None]:
    """Raises an OOM of quantizing as such. `from_pretrained` only logs it, and raises a plain error later."""
    get_operation, errors = Bnb4BitHfQuantizer.get_quantize_ops, list[Exception]()

    def watched(convert: Any, *args: Any, **options: Any) -> Any:
        try:
            return convert(*args, **options)
        except Exception as error:
            if not errors and oom.classify(error) is not None:
                errors.append(error)
            raise

    def get_watched(quantizer: Any) -> Any:  # Importing its class would import bitsandbytes, and start CUDA.
        operation = get_operation(quantizer)
        operation.convert = partial(watched, operation.convert)
        return operation

    try:
        with replaced(Bnb4BitHfQuantizer, "get_quantize_ops", get_watched):
            yield
    except RuntimeError:
        if errors:
            raise errors.pop() from None
        raise


@contextmanager
def new_layers_unquantized(only_body: bool, lacking: Sequence[str] = ()) -> Iterator[None]:
    """Has `from_pretrained` quantize only what the checkpoint holds. It cannot initialise a quantized layer.

    A head is trained whole, so with `only_body` it is not rounded either.
    """
    choose = staticmethod(partial(_plain_layers, only_body, lacking))
    name = "get_modules_to_not_convert"
    with replaced(Bnb4BitHfQuantizer, name, choose), replaced(Bnb8BitHfQuantizer, name, choose):
        yield


def _plain_layers(
    only_body: bool, lacking: Sequence[str], model: Any, *args: Any, **options: Any
) -> list[str]:
    saved_class = getattr(transformers, (model.config.architectures or [""])[0], type(model))
    with torch.device("meta"):
        saved = saved_class(copy.deepcopy(model.config))
    # A head may hold the body under a prefix, or be absent.
    known = {name.removeprefix(f"{saved.base_model_prefix}.") for name, _ in saved.named_modules()}
    body = set(model.base_model.modules())
    new = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        if name.removeprefix(f"{model.base_model_prefix}.") not in known or (only_body and layer not in body)
    ]
    return [*HfQuantizer.get_modules_to_not_convert(saved, *args, **options), *new, *lacking]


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
    for name, layer in quantized_layers(model).items():
        if layer not in body:
            model.set_submodule(name, _plain(layer, 0, model.dtype, layer.weight.device))


def dequantize_with_adapters(model: Any) -> None:
    """Makes each quantized layer and its adapter one plain layer. Quantizing again would round that away."""
    for name, layer in quantized_layers(model).items():
        owner = name.removesuffix(".base_layer")
        delta = 0 if owner == name else model.get_submodule(owner).get_delta_weight("default")
        model.set_submodule(owner, _plain(layer, delta, torch.float32, "cpu"))


def quantized_layers(model: Any) -> dict[str, Any]:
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

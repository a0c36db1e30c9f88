"""Estimates what a pass costs, in floating-point operations, from the model's shape and the kind of device.

Work of other kinds counts as the operations that the device could have done in its time.
"""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from trials.batching.gradients.accumulation import Loss
from trials.batching.gradients.loss_items import is_encoder_decoder
from trials.batching.microbatch.length_buckets import PassCost

# Forward and backward: each is a multiplication and an addition, and the backward pass has two of them.
OPERATIONS_PER_WEIGHT = 6
WEIGHTS_PER_LAYER_BY_WIDTH_SQUARED = 12
# Gradient caching runs the forward pass twice.
CACHING_IN_TRAINING, CACHING_IN_EVALUATION = 4 / 3, 2
_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class _Overheads:
    per_pass: float
    per_layer: float  # Python, and launching kernels
    tokens_per_pass: float  # reading the weights and adding to their gradients takes as long as these do
    per_attention_score: float  # softmax and dropout


# Fitted to BERT-Tiny on one thread.
_CPU = _Overheads(per_pass=5e7, per_layer=8e7, tokens_per_pass=32, per_attention_score=1500)
# Not measured, and high on purpose: 3 ms a pass and 1.5 ms a layer, at 500 TFLOPS. No cut should lose time
# even where the host is slow and the device is fast.
_ACCELERATOR = _Overheads(per_pass=1.5e12, per_layer=7.5e11, tokens_per_pass=1024, per_attention_score=0)


def training_cost(loss: Loss, is_shared: bool) -> PassCost | None:
    """None if cuts cannot be trusted to pay. A team caches gradients whether or not it cuts."""
    return _cost(loss.trainer, CACHING_IN_TRAINING if loss.is_cached and not is_shared else 1)


def evaluation_cost(loss: Loss) -> PassCost | None:
    trainer = loss.trainer
    if is_encoder_decoder(trainer.model) or getattr(trainer.args, "predict_with_generate", False):
        return None  # generating pays the fixed cost again for every token
    cost = _cost(trainer, CACHING_IN_EVALUATION if loss.is_cached else 1)
    # Without a backward pass the arithmetic falls to a third, but the overhead only to a half.
    return cost and replace(cost, fixed=cost.fixed * 1.5)


def _cost(trainer: Any, splitting_factor: float) -> PassCost | None:
    model = next((each for each in trainer.model.modules() if isinstance(each, PreTrainedModel)), None)
    if model is None or trainer.args.torch_compile:  # new shapes would be compiled anew
        return None
    config = model.config.get_text_config()
    width, layers, heads = (getattr(config, name, 0) for name in _SHAPE)
    if not all(isinstance(each, int) and each > 0 for each in (width, layers, heads)):
        return None
    cost = pass_cost(width, layers, heads, _output_weights(model), trainer.args.device.type)
    stacks = 2 if is_encoder_decoder(model) or hasattr(trainer, "encode_rows") else 1
    return replace(cost, fixed=cost.fixed * stacks, splitting_factor=splitting_factor)


def pass_cost(width: int, layers: int, heads: int, output_weights: int, device_type: str) -> PassCost:
    overheads = _CPU if device_type == "cpu" else _ACCELERATOR
    weights = WEIGHTS_PER_LAYER_BY_WIDTH_SQUARED * width**2 * layers + output_weights
    per_token = OPERATIONS_PER_WEIGHT * weights
    return PassCost(
        fixed=overheads.per_pass + overheads.per_layer * layers + overheads.tokens_per_pass * per_token,
        per_token=per_token,
        per_pair=layers * (2 * OPERATIONS_PER_WEIGHT * width + heads * overheads.per_attention_score),
    )


def _output_weights(model: Any) -> int:
    """Those of a head over the vocabulary. With an encoder, only the decoder's tokens meet them."""
    head = None if is_encoder_decoder(model) else model.get_output_embeddings()
    return getattr(head, "in_features", 0) * getattr(head, "out_features", 0)

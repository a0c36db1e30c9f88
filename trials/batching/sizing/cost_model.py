"""Estimates a micro-batch's cost in floating-point operations, from the model's shape and the device type.

Other work counts as the operations that the device could have done in the same time.
"""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from trials.batching.gradients.loss_items import Loss, is_encoder_decoder
from trials.batching.microbatch.length_buckets import CostModel

# A weight takes a multiplication and an addition, once in the forward pass and twice in the backward pass.
OPERATIONS_PER_WEIGHT = 6
WEIGHTS_PER_LAYER_BY_WIDTH_SQUARED = 12
# Gradient caching runs the forward pass twice.
CACHING_IN_TRAINING, CACHING_IN_EVALUATION = 4 / 3, 2
_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class _Overheads:
    per_micro_batch: float
    per_layer: float  # This covers Python and kernel launches.
    weight_tokens: float  # Reading weights and updating gradients takes as long as this many tokens.
    per_attention_score: float  # This covers softmax and dropout.


# These were fitted to BERT-Tiny on one thread.
_CPU = _Overheads(per_micro_batch=5e7, per_layer=8e7, weight_tokens=32, per_attention_score=1500)
# These are not measured, and are high on purpose: 3 ms a micro-batch and 1.5 ms a layer, at 500 TFLOPS.
# Length buckets should never lose time, even with a slow host and a fast device.
_ACCELERATOR = _Overheads(per_micro_batch=1.5e12, per_layer=7.5e11, weight_tokens=1024, per_attention_score=0)


def training_cost(loss: Loss, is_shared: bool) -> CostModel | None:
    """Returns None if length buckets may not pay. A team caches gradients with or without buckets."""
    return _cost(loss.trainer, CACHING_IN_TRAINING if loss.is_cached and not is_shared else 1)


def evaluation_cost(loss: Loss) -> CostModel | None:
    trainer = loss.trainer
    if is_encoder_decoder(trainer.model) or getattr(trainer.args, "predict_with_generate", False):
        return None  # Generation pays the fixed cost again for every token.
    cost = _cost(trainer, CACHING_IN_EVALUATION if loss.is_cached else 1)
    # Without a backward pass the arithmetic falls to a third, but the overhead only to a half.
    return cost and replace(cost, fixed=cost.fixed * 1.5)


def _cost(trainer: Any, splitting_factor: float) -> CostModel | None:
    model = next((each for each in trainer.model.modules() if isinstance(each, PreTrainedModel)), None)
    if model is None or trainer.args.torch_compile:  # Each new shape would be compiled again.
        return None
    config = model.config.get_text_config()
    width, layers, heads = (getattr(config, name, 0) for name in _SHAPE)
    if not all(isinstance(each, int) and each > 0 for each in (width, layers, heads)):
        return None
    overheads = _CPU if trainer.args.device.type == "cpu" else _ACCELERATOR
    # A head over the vocabulary counts, unless only a decoder's tokens reach it.
    head: Any = None if is_encoder_decoder(model) else model.get_output_embeddings()
    head_weights = getattr(head, "in_features", 0) * getattr(head, "out_features", 0)
    weights = WEIGHTS_PER_LAYER_BY_WIDTH_SQUARED * width**2 * layers + head_weights
    per_token = OPERATIONS_PER_WEIGHT * weights
    fixed = overheads.per_micro_batch + overheads.per_layer * layers + overheads.weight_tokens * per_token
    stacks = 2 if is_encoder_decoder(model) or hasattr(trainer, "encode_rows") else 1
    per_pair = layers * (2 * OPERATIONS_PER_WEIGHT * width + heads * overheads.per_attention_score)
    return CostModel(fixed * stacks, per_token, per_pair, splitting_factor)

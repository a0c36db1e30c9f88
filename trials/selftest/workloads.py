"""Sizes the random models and their batches for a machine."""

from dataclasses import dataclass, replace
from typing import Any

from trials.selftest.results import Machine

GB = 10**9
CLASSES = 3
# These are the free bytes that a stock Trainer needs for the language model's two sizes of batch.
AMPLE_BYTES, ENOUGH_BYTES = 38 * GB, 15 * GB
NO_ROOM = f"the 0.5B language model needs {ENOUGH_BYTES // GB} GB of free GPU memory"


@dataclass(frozen=True)
class Workload:
    name: str
    model_type: str
    config: dict[str, Any]
    batch_size: int
    lengths: tuple[int, int]  # the shortest and the longest row
    optimizer: str = "adamw_torch_fused"  # Timings use it. Checks use SGD, since Adam magnifies rounding.

    @property
    def is_language_model(self) -> bool:
        return self.model_type != "bert"


def _shape(vocabulary: int, width: int, layers: int, heads: int, inner: int) -> dict[str, Any]:
    names = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"
    return dict(zip(names, (vocabulary, width, layers, heads, inner), strict=True))


_QWEN = {"num_key_value_heads": 2, "tie_word_embeddings": True, "use_cache": False}
_BERT_BASE = Workload("BERT-base", "bert", _shape(30_522, 768, 12, 12, 3072), 32, (16, 192))
_HALF_BILLION = Workload("0.5B LM", "qwen2", _shape(151_936, 896, 24, 14, 4864) | _QWEN, 16, (32, 256))
_TINY_BERT = Workload("tiny BERT", "bert", _shape(200, 32, 2, 2, 128), 32, (8, 48))
_TINY_LM = Workload("tiny LM", "qwen2", _shape(500, 32, 2, 2, 128) | _QWEN, 16, (8, 48))


def classifier(machine: Machine) -> Workload:
    return _BERT_BASE if machine.gpus else _TINY_BERT


def short_texts(has_gpu: bool) -> Workload:
    """Returns the sweeps' workload, which has no padding to save and leaves most of a GPU idle."""
    return replace(_BERT_BASE if has_gpu else _TINY_BERT, lengths=(16, 16))


def language_model(machine: Machine) -> Workload | None:
    """Returns None if a stock Trainer would not fit."""
    if not machine.gpus:
        return _TINY_LM
    if machine.free_bytes >= AMPLE_BYTES:
        return _HALF_BILLION
    smaller = replace(_HALF_BILLION, lengths=(16, 96), optimizer="sgd")
    return smaller if machine.free_bytes >= ENOUGH_BYTES else None


def fastest_precision(machine: Machine) -> str:
    if not machine.gpus:
        return "fp32"
    return "bf16" if machine.has_bf16 else "fp16"

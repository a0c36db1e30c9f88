"""Provides a key-value cache that holds a prompt once for all its beams, and runs a few beams at a time."""

from typing import Any

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


def can_share(model: Any) -> bool:
    """Returns whether the model's cache holds only keys and values, and no recurrent state or the like."""
    layers = DynamicCache(config=model.config.get_text_config(decoder=True)).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def empty_like(cache: Cache) -> Cache:
    """Returns an empty cache that keeps every position. The attention mask still applies a sliding window."""
    if isinstance(cache, EncoderDecoderCache):
        return EncoderDecoderCache(DynamicCache(), DynamicCache())
    return DynamicCache()


class SharedCache:
    def __init__(self, whole: Cache, prompt: Cache) -> None:
        """Takes over `whole`, the empty cache that the search reorders. `prompt` caches one prefill."""
        self._prompt = prompt
        self._layers = [_BeamsLayer(layer) for layer in _own_attention(prompt).layers]
        _own_attention(whole).layers = list(self._layers)

    def part(self, start: int, stop: int) -> Cache:
        """Returns a cache for a range of beams. A micro-batch that fails on it changes nothing."""
        own = _cache_of([_PartLayer(layer, start, stop) for layer in self._layers])
        if not isinstance(self._prompt, EncoderDecoderCache):
            return own
        source = [_repeated(layer, stop - start) for layer in self._prompt.cross_attention_cache.layers]
        return EncoderDecoderCache(own, _cache_of(source))

    def extend(self, parts: list[Cache]) -> None:
        """Appends the step that all the parts have taken."""
        for layer, *part_layers in zip(
            self._layers, *(_own_attention(part).layers for part in parts), strict=True
        ):
            layer.update(
                *(torch.cat(each) for each in zip(*(part.added for part in part_layers), strict=True))
            )


class _BeamsLayer(DynamicLayer):
    """Holds the keys and values that follow the prompt."""

    def __init__(self, prompt: Any) -> None:
        super().__init__()
        self.prompt = prompt

    def get_seq_length(self) -> int:
        return self.prompt.get_seq_length() + super().get_seq_length()

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.is_initialized:
            super().reorder_cache(beam_idx)


class _PartLayer(DynamicLayer):
    """Assembles the full history of its beams only while the layer's attention needs it."""

    def __init__(self, whole: Any, start: int, stop: int) -> None:
        super().__init__()
        self._whole = whole
        self._rows = slice(start, stop)
        self.added: tuple[torch.Tensor, ...] = ()

    def get_seq_length(self) -> int:
        return self._whole.get_seq_length() + (self.added[0].shape[-2] if self.added else 0)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.added = key_states, value_states
        whole = self._whole
        return (
            self._joined(whole.prompt.keys, whole.keys, key_states),
            self._joined(whole.prompt.values, whole.values, value_states),
        )

    def _joined(self, prompt: torch.Tensor, earlier: torch.Tensor | None, new: torch.Tensor) -> torch.Tensor:
        between = [] if earlier is None else [earlier[self._rows]]
        return torch.cat([prompt.expand(len(new), *prompt.shape[1:]), *between, new], dim=-2)


def _own_attention(cache: Cache) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def _cache_of(layers: list[Any]) -> DynamicCache:
    cache = DynamicCache()
    cache.layers = layers
    return cache


def _repeated(source: Any, rows: int) -> DynamicLayer:
    layer = DynamicLayer()
    layer.keys, layer.values = (each.expand(rows, *each.shape[1:]) for each in (source.keys, source.values))
    layer.is_initialized = True
    return layer

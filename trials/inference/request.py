"""Reads the arguments of a `model.generate` call, and slices them for a group of its prompts."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from transformers import Cache

from trials.batching.private_torch import uncompiled

DEFAULT_NEW_TOKENS = 20  # This is transformers' default.
_PROMPT_NAMES = ("inputs", "input_ids", "inputs_embeds", "input_features", "input_values", "pixel_values")
# A second attempt would repeat what these have already sent or kept, or leave other processes waiting.
_SINGLE_USE = ("streamer", "assistant_model", "custom_generate", "synced_gpus")
# These may hold data for each prompt, which a group would read from the wrong place.
_MAY_INDEX_PROMPTS = ("logits_processor", "stopping_criteria")
# These read the prompt's tokens or count them, and would take its padding for part of it.
_SEES_PADDING = ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "sequence_bias")
_PENALTIES = ("repetition_penalty", "encoder_repetition_penalty", "guidance_scale")


class Request:
    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self.model = model
        self.options = options
        prompts = self._prompts()
        self.count, self.width = (1, 1) if prompts is None else (len(prompts), prompts.shape[1])
        self.beams: int = self.setting("num_beams") or 1
        self.rows_per_prompt: int = max(self.beams, self.setting("num_return_sequences") or 1)

    def setting(self, name: str) -> Any:
        """Returns a setting from the keywords, or else the given config, or else the model's config."""
        if name in self.options:
            return self.options[name]
        given = getattr(self.options.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if given is None else given

    @property
    def length(self) -> int:
        """Returns the length of a row that generates to its limit."""
        new_tokens, max_length = self.setting("max_new_tokens"), self.setting("max_length")
        if new_tokens or not max_length:
            return self.width + (new_tokens or DEFAULT_NEW_TOKENS)
        return self.width + max_length if self.model.config.is_encoder_decoder else max_length

    @property
    def end_tokens(self) -> list[int]:
        ends = self.setting("eos_token_id")
        return [] if ends is None else torch.as_tensor(ends).flatten().tolist()

    @property
    def filler(self) -> int:
        """Returns the token that pads a sequence which ended before the longest."""
        pad, ends = self.setting("pad_token_id"), self.end_tokens
        if self.beams > 1:  # Beam search treats a pad token of 0, such as T5's, as unset.
            return int(pad or ends[0]) if ends else -1
        return int(pad) if pad is not None else next(iter(ends), 0)

    @property
    def ignores_padding(self) -> bool:
        """Returns whether a prompt generates the same tokens with and without padding."""
        if any(map(self.setting, _SEES_PADDING)) or not self._skips_padding():
            return False
        if any(self.setting(name) not in (None, 1) for name in _PENALTIES):
            return False
        counts_the_prompt = self.setting("min_length") or not self.setting("max_new_tokens")
        return self.model.config.is_encoder_decoder or not counts_the_prompt

    @property
    def obstacle(self) -> str | None:
        """Returns the argument, if any, with which the call can be neither repeated nor split."""
        for name, value in self.options.items():
            is_uneven = _is_per_prompt(name, value) and len(value) not in (1, self.count)
            is_whole = name in _SINGLE_USE or (name in _MAY_INDEX_PROMPTS and self.count > 1)
            if (is_whole and value) or isinstance(value, Cache) or is_uneven:
                return name
        return None

    def for_prompts(self, start: int, stop: int) -> dict[str, Any]:
        """Returns the options for a range of prompts. Padding stays, as lengths and penalties count it."""

        def select(name: str, value: Any) -> Any:
            if name == "encoder_outputs" and isinstance(value, Mapping):
                outputs: Any = copy.copy(value)  # `generate` repeats it for the beams, in place.
                for key, item in value.items():
                    is_tensor = isinstance(item, torch.Tensor)
                    outputs[key] = item[start:stop] if is_tensor else tuple(each[start:stop] for each in item)
                return outputs
            if name == "prefix_allowed_tokens_fn" and value is not None:
                return lambda prompt, tokens: value(start + prompt, tokens)
            return value[start:stop] if _is_per_prompt(name, value) and len(value) == self.count else value

        return {name: select(name, value) for name, value in self.options.items()}

    def _skips_padding(self) -> bool:
        """Returns False for a decoder without position ids, whose positions or state include left padding."""
        model = getattr(self.model, "get_base_model", lambda: self.model)()  # This removes PEFT's wrapper.
        forward = uncompiled(model).forward
        return model.config.is_encoder_decoder or "position_ids" in inspect.signature(forward).parameters

    def _prompts(self) -> torch.Tensor | None:
        for name in _PROMPT_NAMES:
            if self.options.get(name) is not None:
                return self.options[name]
        encoded = self.options.get("encoder_outputs")
        return None if encoded is None else encoded[0]


def _is_per_prompt(name: str, value: Any) -> bool:
    if name == "decoder_start_token_id" and isinstance(value, list):
        return True
    return isinstance(value, torch.Tensor) and value.ndim > 0 and name != "eos_token_id"

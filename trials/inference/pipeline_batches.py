"""Batches a pipeline's forward step so that each row's output is what it would be alone.

Stock batching always pads, which shows in extracted features and changes some generated texts. Here rows are
padded only where that is known to be harmless. Otherwise only rows of the same shape share a micro-batch.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.pipelines.pt_utils import PipelineIterator

from trials.inference.batcher import Item
from trials.inference.generation import Sizes, generate_in_groups
from trials.inference.pipeline_calls import Call
from trials.inference.request import Request
from trials.inference.token_budget import oom_guard_for

_IGNORE_RIGHT_PADDING = (
    transformers.TextClassificationPipeline,
    transformers.TokenClassificationPipeline,
    transformers.ZeroShotClassificationPipeline,
    transformers.FillMaskPipeline,
    transformers.FeatureExtractionPipeline,
)
_PLAIN_TOKENIZING = {"truncation", "max_length"}
# These let padding into other positions in spite of the mask, by convolution, pooling or a Fourier transform.
_MIX_POSITIONS = ("canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "yoso")
# XLNet's classifier reads the last position, and its pipelines cannot take a batch's outputs apart.
_XLNET = "xlnet"
# With these, a row's output depends on its place in a batch, or on when the others end.
_ONE_AT_A_TIME = (
    "stop_strings",
    "stopping_criteria",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "return_dict_in_generate",
    "prompt_lookup_num_tokens",
)


def ignores_right_padding(model: Any, tokenizer: Any) -> bool:
    # A decoder's classifier finds a row's last token by the config's pad token.
    pad = tokenizer.pad_token_id
    is_same_pad = pad is not None and getattr(model.config, "pad_token_id", None) == pad
    return is_same_pad and model.config.model_type not in (*_MIX_POSITIONS, _XLNET)


class BatchedForward:
    padding_side = "right"

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._pad = getattr(pipe.tokenizer, "pad_token_id", None)
        is_known = type(pipe) in _IGNORE_RIGHT_PADDING
        self._pads = is_known and ignores_right_padding(pipe.model, pipe.tokenizer)
        # A decoder's classifier refuses any batch without a pad token.
        self._shares = not is_known or getattr(pipe.model.config, "pad_token_id", None) is not None
        self._shares &= pipe.model.config.model_type != _XLNET

    def preprocess(self, calls: list[Call]) -> list[Any]:
        """Returns the pipeline's `preprocess` result for each input of each call."""
        pipe: Any = self._pipe
        options = calls[0].preprocess
        inputs = [each for call in calls for each in call.inputs]
        is_plain = all(isinstance(each, str) for each in inputs) and set(options) <= _PLAIN_TOKENIZING
        if not (is_plain and type(self._pipe) is transformers.TextClassificationPipeline):
            return [pipe.preprocess(each, **call.preprocess) for call in calls for each in call.inputs]
        # Making tensors text by text takes a third of a small classifier's time.
        encoded = pipe.tokenizer(inputs, **options)
        lengths = [len(ids) for ids in encoded["input_ids"]]
        columns = (
            torch.from_numpy(numpy.fromiter(chain.from_iterable(rows), numpy.int64))[None].split(lengths, 1)
            for rows in encoded.values()
        )
        return [dict(zip(encoded, row, strict=True)) for row in zip(*columns, strict=True)]

    def to_item(self, item: Any, parameters: dict[str, Any]) -> Item:
        """Wraps a result of `preprocess` for the batcher. `parameters` are those of `forward`."""
        if not isinstance(item, Mapping):
            return Item(item, 1, None)
        item = dict(item)
        shapes = {name: value.shape for name, value in item.items() if isinstance(value, torch.Tensor)}
        length = shapes["input_ids"][-1] if "input_ids" in shapes else 1
        if not (self._shares and shapes and length and all(shape[:1] == (1,) for shape in shapes.values())):
            return Item(item, max(length, 1), None)
        is_padded = self._pads and "attention_mask" in shapes
        return Item(item, length, tuple(item) if is_padded else (*item, *shapes.values()))

    def forward(self, items: list[Any], parameters: dict[str, Any]) -> list[Any]:
        if len(items) == 1:  # Pass a copy, because `forward` removes keys and may be retried.
            return [self._pipe.forward(copy.copy(items[0]), **parameters)]
        batch = {name: self._collated(name, [item[name] for item in items]) for name in items[0]}
        outputs = PipelineIterator([batch], self._pipe.forward, parameters, loader_batch_size=len(items))
        return [self._unpadded(output, item) for output, item in zip(outputs, items, strict=True)]

    def _collated(self, name: str, values: list[Any]) -> Any:
        if not isinstance(values[0], torch.Tensor):
            return values
        if all(value.shape == values[0].shape for value in values):
            return torch.cat(values)
        filler = {"input_ids": self._pad or 0, "special_tokens_mask": 1}.get(name, 0)
        return pad_sequence([value[0] for value in values], True, filler, self.padding_side)

    def _unpadded(self, output: Any, item: dict[str, Any]) -> Any:
        if not (self._pads and isinstance(self._pipe, transformers.FeatureExtractionPipeline)):
            return output
        features = output[0]  # These are by token, unless the model pools them.
        return (features[:, : item["input_ids"].shape[1]].clone() if features.ndim == 3 else features,)


class BatchedGeneration(BatchedForward):
    padding_side = "left"

    def __init__(self, pipe: Any) -> None:
        super().__init__(copy.copy(pipe))
        self._model = pipe.model
        self._pipe.model = _WithGenerate(pipe.model, self._generate)
        self._guard, self._sizes = oom_guard_for(pipe.model, None), Sizes()
        self._request: Request | None = None

    def to_item(self, item: Any, parameters: dict[str, Any]) -> Item:
        request = self._request or self._first_request(item, parameters)
        plain = super().to_item(item, parameters)
        length = plain.length + (request.setting("max_new_tokens") or request.length)
        return Item(plain.content, length * request.rows_per_prompt, plain.kind)

    def _first_request(self, item: Any, parameters: dict[str, Any]) -> Request:
        """Captures the options that the pipeline adds, which show only when it calls the model."""
        with suppress(_OptionsCaptured):
            self._pipe.forward(dict(item), **parameters)
        request = self._request
        assert request is not None
        self._pads = request.ignores_padding
        self._shares &= not (request.obstacle or any(map(request.setting, _ONE_AT_A_TIME)))
        return request

    def _generate(self, **options: Any) -> Any:
        request = Request(self._model, options)
        if self._request is None:
            self._request = request
            raise _OptionsCaptured
        if request.count > 1:  # The batcher handles a micro-batch that does not fit.
            return self._model.generate(**options)
        return generate_in_groups(request, self._guard, self._sizes)

    def _unpadded(self, output: Any, item: dict[str, Any]) -> Any:
        assert self._request is not None
        prompt, width = item["input_ids"], output["input_ids"].shape[1]
        sequences = output["generated_sequence"]
        is_end = torch.isin(sequences[..., width:], torch.tensor(self._request.end_tokens, dtype=torch.long))
        steps = int((is_end.cumsum(-1) == 0).sum(-1).max()) + 1
        kept = sequences[..., width - prompt.shape[1] : width + steps]
        return {**output, "input_ids": prompt, "generated_sequence": kept}


class _OptionsCaptured(Exception):
    """Ends a call that was made only to see its options."""


class _WithGenerate:
    """Wraps a model to replace its `generate`."""

    def __init__(self, model: Any, generate: Callable[..., Any]) -> None:
        self._model = model
        self.generate = generate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

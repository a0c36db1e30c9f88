"""Generates from one prompt whose beams do not fit together. transformers still runs the search itself."""

import copy
import inspect
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from transformers import Cache, GenerationMixin

from trials.batching.memory.oom_guard import OomFailure
from trials.batching.microbatch.partition import even_size
from trials.inference.merge_outputs import concatenate
from trials.inference.request import Request
from trials.inference.shared_cache import SharedCache, can_share, empty_like
from trials.inference.token_budget import TokenBudget, oom_guard_for

_CACHE_NAMES = {"cache", "past_key_values"}
_RECORDED = ("attentions", "hidden_states", "decoder_attentions", "cross_attentions", "decoder_hidden_states")


def can_split_beams(request: Request) -> bool:
    # Guidance calls the model itself, with rows of its own.
    is_guided = request.setting("guidance_scale") not in (None, 1)
    return request.rows_per_prompt > 1 and not is_guided and _generating_model(request.model) is not None


def generate_with_split_beams(request: Request, options: Mapping[str, Any], budget: TokenBudget) -> Any:
    """Generates from the `options` of one prompt, and runs its beams in micro-batches."""
    model = _generating_model(request.model)
    # A shallow copy shares the weights, and leaves the model as it is for other threads.
    proxy = copy.copy(model)
    proxy.__class__ = _with_split_forward(model.__class__)
    proxy.split_forward = _SplitForward(model, request, budget)
    takes_cache = _CACHE_NAMES & set(inspect.signature(model.forward).parameters)
    if not (takes_cache and can_share(model)):
        options = {**options, "use_cache": False}  # This is slower, but lets any model's rows be split.
    if request.setting("cache_implementation"):
        options = {**options, "cache_implementation": None}
    output = proxy.generate(**options)
    if isinstance(output, torch.Tensor):
        return output
    return type(output)(**{name: value for name, value in output.items() if not isinstance(value, Cache)})


def _generating_model(model: Any) -> Any:
    """Returns the model inside a compiled or PEFT wrapper, or None if the wrapper cannot be bypassed."""
    model = getattr(model.generate, "__self__", model)
    if hasattr(model, "get_base_model") and not model.active_peft_config.is_prompt_learning:
        model = model.get_base_model()
    return model if isinstance(model, GenerationMixin) else None


@cache
def _with_split_forward(model_class: Any) -> type:
    """Returns a subclass that overrides `__call__`, which unlike `forward` is outside the model's hooks."""
    members = {"__call__": lambda self, **inputs: self.split_forward(inputs)}
    return type(model_class.__name__, (model_class,), members | {"__module__": model_class.__module__})


class _SplitForward:
    """Replaces the model's calls during one search."""

    def __init__(self, model: Any, request: Request, budget: TokenBudget) -> None:
        self._model = model
        self._rows = request.rows_per_prompt
        self._length = request.width
        self._budget = budget
        self._guard = oom_guard_for(model, None)
        self._has_started = False
        self._cache: SharedCache | None = None

    def __call__(self, inputs: dict[str, Any]) -> Any:
        caches = {name: value for name, value in inputs.items() if isinstance(value, Cache)}
        parts = self._next_step(inputs, caches) if self._has_started else self._first_step(inputs, caches)
        self._has_started = True
        self._length += 1
        joined = {name: concatenate([part[name] for part in parts]) for name in parts[0]}
        return self._output_class(**joined, **caches)

    def _first_step(self, inputs: dict[str, Any], caches: dict[str, Cache]) -> list[dict[str, Any]]:
        """Runs one beam for all, because they are still the same."""
        prompts = {name: empty_like(whole) for name, whole in caches.items()}
        part = self._run(inputs, 0, 1, prompts)
        for name, whole in caches.items():
            self._cache = SharedCache(whole, prompts[name])
        return [part] * self._rows

    def _next_step(self, inputs: dict[str, Any], caches: dict[str, Cache]) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = []
        part_caches: list[Cache] = []
        start = 0
        while start < self._rows:
            rows = even_size(self._rows - start, self._budget.rows_at(self._length))
            own = dict.fromkeys(caches, self._cache.part(start, start + rows)) if self._cache else {}
            outcome = self._guard.run(partial(self._run, inputs, start, start + rows, own))
            if isinstance(outcome, OomFailure):
                if rows == 1:
                    raise outcome.error
                self._budget.failed(rows, self._length)
                continue
            self._budget.worked(rows, self._length)
            parts.append(outcome)
            part_caches.extend(own.values())
            start += rows
        if self._cache:
            self._cache.extend(part_caches)
        return parts

    def _run(self, inputs: dict[str, Any], start: int, stop: int, caches: dict[str, Cache]) -> dict[str, Any]:
        output = self._model(**self._select(inputs, slice(start, stop)) | caches)
        self._output_class = type(output)
        recorded = {name: output[name] for name in _RECORDED if name in output}
        return {"logits": output.logits[:, -1:].clone(), **recorded}

    def _select(self, value: Any, rows: slice) -> Any:
        if isinstance(value, dict):  # The encoder's outputs are a dict too.
            return type(value)(**{name: self._select(item, rows) for name, item in value.items()})
        return value[rows] if isinstance(value, torch.Tensor) and value.shape[:1] == (self._rows,) else value

"""Scores a language model's labelled tokens a chunk at a time, so that a batch's logits are never held.

The body runs once. For each chunk the model's own forward then runs again, with a body that only returns that
chunk's hidden states. So whatever a head does, such as scaling or capping its logits, is done as it is.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trials.batching.memory import oom
from trials.batching.patching import replaced
from trials.batching.transfers import copies_in_order, host_copy
from trials.tasks.metrics.losses import IGNORED_LABEL

# A chunk has about this many logits. An accelerator needs more, or it would wait for the launches.
CPU_LOGITS, ACCELERATOR_LOGITS = 2**22, 2**25
MIN_TOKENS = 48  # With fewer, reading the head's weights takes longer than multiplying by them.
# A chunk's logits may differ from the whole row's by this share of their range, through rounding alone.
ROUNDING = 0.02


@dataclass(frozen=True)
class TokenScores:
    """Holds an entry for each token but a row's first, which is 0 where there is no label."""

    log_probs: torch.Tensor
    is_top1: torch.Tensor  # It is worked out only without gradients.
    label_mask: torch.Tensor
    aux_loss: Any  # It is a router's, if the model has one.

    def by_example(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each example's summed loss, and for each of its tokens 1, 0 or the ignored label."""
        is_correct = self.is_top1.to(torch.int8).masked_fill(~self.label_mask, IGNORED_LABEL)
        return -self.log_probs.sum(1), is_correct


class ChunkedHead:
    """Tries a model on a few tokens. Unless chunks give the same logits, it takes them from whole batches."""

    def __init__(self, model: Any) -> None:
        self._model = model
        config = model.config.get_text_config()
        self._options = {"output_router_logits": False} if hasattr(config, "output_router_logits") else {}
        self._body: Any = None
        self._wrap: Callable[[torch.Tensor], Any] = lambda states: states
        was_training, device = model.training, model.device
        same_draws = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
        try:
            with torch.no_grad(), same_draws:
                model.eval()
                self._find_body()
        except Exception as error:
            if oom.classify(error) is not None:
                raise
            self._body = None
        finally:
            model.train(was_training)

    @property
    def is_chunked(self) -> bool:
        return self._body is not None

    def __call__(
        self, inputs: Mapping[str, Any], model: Any = None, label_smoothing: float = 0
    ) -> TokenScores:
        """Scores `inputs["labels"]`, which are not shifted. `model` may wrap the one that was given."""
        labels = inputs["labels"]
        given = {name: value for name, value in inputs.items() if name != "labels"}
        states, outputs = self._run_body(partial(self._model if model is None else model, **given))
        # The labels' copy on the host gives the positions without waiting for the device.
        places = (host_copy(labels)[:, 1:] != IGNORED_LABEL).nonzero()
        if not len(places):  # The loss must still have a gradient.
            places = places.new_zeros(1, 2)
        rows, columns = places.to(labels.device, non_blocking=copies_in_order(labels.device)).T
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        logits_at_once = CPU_LOGITS if labels.is_cpu else ACCELERATOR_LOGITS
        size = max(logits_at_once // outputs.logits.shape[-1], MIN_TOKENS)
        score = partial(self._score, label_smoothing, not torch.is_grad_enabled())
        *chunks, last = zip(*(each[rows, columns].split(size) for each in (states, targets)), strict=True)
        # The backward pass begins with the last chunk, which therefore need not be computed again.
        again = partial(checkpoint, score, use_reentrant=False) if torch.is_grad_enabled() else score
        scored = [*(again(*chunk) for chunk in chunks), score(*last)]
        log_probs, is_top1 = (
            values.new_zeros(labels.shape).index_put((rows, columns), values)[:, :-1]
            for values in map(torch.cat, zip(*scored, strict=True))
        )
        return TokenScores(log_probs, is_top1, targets[:, :-1] != IGNORED_LABEL, outputs.get("aux_loss"))

    def _score(
        self, label_smoothing: float, ranks: bool, states: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self._logits(states).float()
        losses = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
        return -losses, logits.argmax(-1) == targets if ranks else torch.zeros_like(targets, dtype=torch.bool)

    def _run_body(self, forward: Callable[..., Any]) -> tuple[torch.Tensor, Any]:
        """Returns what `_logits` reads, and the model's outputs. Its head sees only the first token."""
        if self._body is None:
            outputs = forward()
            return outputs.logits, outputs
        body, kept = self._body.forward, []

        def shortened(*args: Any, **kwargs: Any) -> Any:
            outputs = body(*args, **kwargs)
            kept.append(outputs[0])
            return _with_states(outputs, outputs[0][:1, :1].detach())

        with replaced(self._body, "forward", shortened):
            outputs = forward(use_cache=False)
        return kept[0], outputs

    def _logits(self, states: torch.Tensor) -> torch.Tensor:
        if self._body is None:
            return states
        ids = states.new_zeros(1, len(states), dtype=torch.long)
        with replaced(self._body, "forward", lambda *args, **kwargs: self._wrap(states[None])):
            return self._model(input_ids=ids, use_cache=False, **self._options).logits.squeeze(0)

    def _find_body(self) -> None:
        """Takes the outermost part that holds the embeddings and is called. It may raise anything."""
        model, seen = self._model, []
        plain = model.get_base_model() if hasattr(model, "get_base_model") else model
        embeddings = plain.get_input_embeddings()
        parts = [each for each in plain.modules() if each is not plain and embeddings in each.modules()]

        def record(part: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
            seen.append((part, outputs := forward(*args, **kwargs)))
            return outputs

        ids = torch.arange(5, 11, device=model.device)[None]
        run = partial(model, input_ids=ids, attention_mask=torch.ones_like(ids))
        with ExitStack() as stack:
            for part in parts:
                stack.enter_context(replaced(part, "forward", partial(record, part, part.forward)))
            whole = run(use_cache=False).logits[0].float()
        self._body, outputs = seen[-1]
        self._wrap = partial(_with_states, outputs if isinstance(outputs, tuple) else _emptied(outputs))
        states, _ = self._run_body(run)
        # In another order, a head that reads its neighbours or the positions would show.
        chunked = self._logits(outputs[0][0].flip(0)).flip(0).float()
        finite = whole[whole.isfinite()]
        margin = ROUNDING * float(finite.max() - finite.min())
        if states.shape[:2] != ids.shape or not torch.allclose(chunked, whole, rtol=0, atol=margin):
            self._body = None


def _with_states(outputs: Any, states: torch.Tensor) -> Any:
    if isinstance(outputs, tuple):
        return (states, *outputs[1:])
    changed = copy.copy(outputs)
    changed[next(iter(outputs))] = states
    return changed


def _emptied(outputs: Any) -> Any:
    name = next(iter(outputs))
    return type(outputs)(**{name: outputs[name]})

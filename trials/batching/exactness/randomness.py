"""Holds a model's randomness still, so that a whole batch and its micro-batches can be compared.

Dropout is turned off. Any other draw gets values that depend only on the place along its last axis, and so
are the same for an example in any micro-batch.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch.nn import functional

from trials.batching.gradients.accumulation import Gradients
from trials.batching.microbatch.batch import tensors_in
from trials.batching.patching import replaced
from trials.batching.private_torch import TorchDispatchMode, named_arguments
from trials.batching.state_snapshot import GENERATORS, Contents, Snapshot, modules_of

_DROPOUT_WORDS = ("dropout", "layerdrop", "drop_prob", "drop_path", "pdrop")
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples cover the unit interval evenly.
_NUMPY_BY_ELEMENT = (
    "rand randn random random_sample uniform normal standard_normal binomial beta randint integers"
)
_NUMPY_BY_CALL = "choice permutation shuffle"
_PYTHON = "random uniform gauss betavariate randint randrange choice choices sample shuffle"
_SDPA_DROPOUT_PLACE = 4


@contextmanager
def dropout_zeroed(trainer: Any) -> Iterator[None]:
    """Turns dropout off but keeps the model in training mode, where BatchNorm couples the rows."""
    attend: Any = functional.scaled_dot_product_attention

    def attend_to_all(*args: Any, **kwargs: Any) -> Any:
        if len(args) > _SDPA_DROPOUT_PLACE:
            return attend(*args[:_SDPA_DROPOUT_PLACE], 0.0, *args[_SDPA_DROPOUT_PLACE + 1 :], **kwargs)
        return attend(*args, **kwargs | {"dropout_p": 0.0})

    with ExitStack() as stack:
        stack.enter_context(replaced(functional, "dropout", lambda input, *args, **kwargs: input))
        stack.enter_context(replaced(functional, "scaled_dot_product_attention", attend_to_all))
        for module in modules_of(trainer):
            is_dropout = "dropout" in type(module).__name__.lower()
            for name, value in list(vars(module).items()):
                is_rate = (is_dropout and name == "p") or any(word in name for word in _DROPOUT_WORDS)
                if is_rate and isinstance(value, float):
                    stack.enter_context(replaced(module, name, 0.0))
        yield


@contextmanager
def second_views_scaled(gradients: Gradients) -> Iterator[None]:
    """Makes dropout halve its input when the model gets the same tensor again in one pass.

    Without dropout, a term that compares two such runs, as R-Drop's does, would be zero and go unchecked.
    """
    trainer, add_whole = gradients.loss.trainer, gradients.add_whole
    seen: list[torch.Tensor | None] = []
    is_repeat = False

    def new_pass(*args: Any, **kwargs: Any) -> torch.Tensor:
        seen.clear()
        return add_whole(*args, **kwargs)

    def enter(module: Any, args: Any, kwargs: Any) -> None:
        nonlocal is_repeat
        first = next(iter(tensors_in((args, kwargs))), None)
        is_repeat = first is not None and any(first is each for each in seen)
        seen.append(first)

    def leave(*_: Any) -> None:
        nonlocal is_repeat
        is_repeat = False

    def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return input / 2 if training and is_repeat else input

    with ExitStack() as stack:
        # A gradient cache is exact for any term, and a hook would break a compiled graph.
        if not (gradients.loss.is_cached or trainer.args.torch_compile):
            stack.enter_context(trainer.model.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(trainer.model.register_forward_hook(leave, always_call=True))
            stack.enter_context(replaced(functional, "dropout", dropout))
            stack.enter_context(replaced(gradients, "add_whole", new_pass))
        yield


class StillDraws(TorchDispatchMode):
    """Replaces the draws of torch, NumPy and Python, and notes the distributions that were asked for."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._start = Snapshot(trainer.args.device)
        self._own_generators = [
            (owner, name, value)
            for owner in (trainer, *modules_of(trainer))
            for name, value in vars(owner).items()
            if isinstance(value, GENERATORS) and not isinstance(value, torch.Generator)
        ]
        self.distributions: set[tuple[Any, ...]] = set()
        self.has_sampled_data = False  # A single number, as for layer drop, does not count.

    @contextmanager
    def held(self) -> Iterator[None]:
        self.distributions = set()
        with ExitStack() as stack:
            for module, names in ((numpy.random, f"{_NUMPY_BY_ELEMENT} {_NUMPY_BY_CALL}"), (random, _PYTHON)):
                for name in filter(vars(module).__contains__, names.split()):
                    still = self._repeating(getattr(module, name), name, self._start.restore)
                    stack.enter_context(replaced(module, name, still))
            for owner, name, generator in self._own_generators:
                stack.enter_context(replaced(owner, name, _StillGenerator(generator, self._repeating)))
            with self:
                yield

    def _repeating(self, draw: Callable[..., Any], name: str, rewind: Callable[[], None]) -> Any:
        def repeated(*args: Any, **kwargs: Any) -> Any:
            self.has_sampled_data = True
            rewind()
            values = draw(*args, **kwargs)
            if isinstance(values, numpy.ndarray) and values.size and name in _NUMPY_BY_ELEMENT.split():
                values[...] = values[(0,) * max(values.ndim - 1, 1)] if values.ndim else values
            return values

        return repeated

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in name or "rnn" in name:
            return func(*args, **kwargs)
        given = named_arguments(func, args, kwargs)
        rates = given["self"].clone() if name == "bernoulli" and "p" not in given else None
        self._start.restore()  # A distribution that is not replaced below at least repeats itself.
        result = func(*args, **kwargs)
        if name == "native_dropout":
            return given["input"].clone(), torch.ones_like(result[1])
        if torch.is_tensor(result) and result.numel():
            self.has_sampled_data |= result.ndim > 0 and "dropout" not in name
            self.distributions.add((name, *(each for each in given.values() if isinstance(each, float))))
            values = _values(name, given | ({} if rates is None else {"p": rates}), result)
            if values is not None:
                result.copy_(values)
        return result


class _StillGenerator:
    def __init__(self, generator: Any, repeating: Callable[..., Any]) -> None:
        self._generator, self._repeating, self._start = generator, repeating, Contents([generator])

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._generator, name)
        return self._repeating(member, name, self._start.restore) if callable(member) else member


def _values(name: str, given: dict[str, Any], like: torch.Tensor) -> Any:
    # A vector may run along the examples, so all its entries are equal.
    places = torch.arange(1, like.shape[-1] + 1, device=like.device) if like.ndim > 1 else like.new_ones(())
    uniform = (places.float() * _GOLDEN_RATIO % 1).clamp(0.001, 0.999)
    match name:
        case "rand" | "uniform":
            return given.get("from", 0) + uniform * (given.get("to", 1) - given.get("from", 0))
        case "randn" | "normal":
            return given.get("mean", 0) + torch.special.ndtri(uniform) * given.get("std", 1)
        case "bernoulli":
            return uniform < given.get("p", 0.5)
        case "randint":
            return given.get("low", 0) + (uniform * (given["high"] - given.get("low", 0))).long()
        case "exponential":
            return -uniform.log() / given.get("lambd", 1)
        case "multinomial":
            return given["self"].argsort(dim=-1, descending=True, stable=True)[..., : like.shape[-1]]
        case "randperm":  # The identity would hide a loss that pairs each row with a random other.
            return torch.arange(len(like), device=like.device).roll(1)
    return None

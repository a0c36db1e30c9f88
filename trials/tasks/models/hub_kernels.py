"""Keeps Hub kernels off unless they are asked for.

Newer releases of transformers turn them on in `from_pretrained`, and then download them on a GPU. That fails
offline, and kernels that differ by node would change the experiment.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import MethodType
from typing import Any

from transformers import PreTrainedModel

from trials.spec import Settings


def asks_for_kernels(settings: Settings) -> bool:
    # A custom Trainer's `model` may hold anything, and the settings of an older sweep lack the key.
    return settings.get("model.kernels") is True


def uses_kernels(model: Any) -> bool:
    """Says whether transformers has kernels on for any part, or `kernels.kernelize` has replaced a layer."""
    return any(
        getattr(module, "use_kernels", False) is True
        or (hasattr(module, "kernel_layer_name") and isinstance(vars(module).get("forward"), MethodType))
        for module in model.modules()
    )


@contextmanager
def default_use_kernels(default: bool) -> Iterator[None]:
    """Sets `use_kernels` in each call of `from_pretrained` that says nothing about kernels.

    The variable USE_HUB_KERNELS would also override a script's own `use_kernels=True`.
    """
    original = vars(PreTrainedModel)["from_pretrained"]

    @wraps(original.__func__)
    def from_pretrained(cls: type, *args: Any, **options: Any) -> Any:
        if all(options.get(name) is None for name in ("use_kernels", "kernel_config", "kernels_mode")):
            options["use_kernels"] = default
        return original.__func__(cls, *args, **options)

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        PreTrainedModel.from_pretrained = original  # type: ignore[method-assign]

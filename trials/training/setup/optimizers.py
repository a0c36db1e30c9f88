"""Gives a trial the optimizer that its config asks for."""

import inspect
from typing import Any

import torch
from transformers import Trainer

from trials.errors import InputError, suggestion
from trials.importing import import_object

_NAMED = {"lamb": "pytorch_optimizer:Lamb"}
# These map the config's keys to their names in an optimizer's parameter groups.
IN_GROUPS = {"learning_rate": "lr", "weight_decay": "weight_decay", "adam_epsilon": "eps"}
_BETAS = ("adam_beta1", "adam_beta2")
OPTIMIZER_KEYS = ("optim", "optim_args", "optim_kwargs", *IN_GROUPS, *_BETAS)


def find_optimizer(name: str | None, code_folder: str) -> Any:
    """Returns the class behind `lamb` or an import path, or None for one of Trainer's own names."""
    reference = _NAMED.get(name or "", name or "")
    if "." not in reference and ":" not in reference:
        return None
    found = import_object(reference, code_folder)
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise InputError(f"{reference} is not a subclass of torch.optim.Optimizer")
    return found


def choose_optimizer(
    given: dict[str, Any], optimizer_class: Any, args: Any, training: dict[str, Any], notices: list[str]
) -> tuple[Any, dict[str, Any]] | None:
    """Returns Trainer's `optimizer_cls_and_kwargs`, preferring the config's choice to the script's."""
    scripts_choice: Any = given.get("optimizer_cls_and_kwargs") or (None, {})
    scripts_class, scripts_kwargs = scripts_choice
    if "learning_rate" not in training and scripts_kwargs.get("lr") is not None:
        args.learning_rate = scripts_kwargs["lr"]
    extra = training.get("optim_kwargs") or {}
    if optimizer_class is not None:
        chosen = _with_configured(optimizer_class, {"lr": args.learning_rate}, training)
    elif scripts_class is not None and "optim" not in training:
        optimizer_class, chosen = scripts_class, _with_configured(scripts_class, scripts_kwargs, training)
    elif extra:
        optimizer_class, chosen = Trainer.get_optimizer_cls_and_kwargs(args, given.get("model"))
    else:
        return None
    notices += _check_keywords(optimizer_class, extra, training)
    return optimizer_class, chosen | extra


def configure_ready_made(optimizer: Any, has_schedule: bool, training: dict[str, Any]) -> None:
    """Sets the configured values that have one clear place in an optimizer that the script has built."""
    groups = optimizer.param_groups
    wanted = {name: training[key] for key, name in IN_GROUPS.items() if key in training}
    wanted |= training.get("optim_kwargs") or {}
    if "betas" in groups[0] and training.keys() & set(_BETAS):
        wanted["betas"] = _betas(groups[0]["betas"], training)
    if has_schedule:  # The schedule has already copied the rate.
        wanted.pop("lr", None)
    for name, value in wanted.items():
        # Biases and norms are often exempt from decay, and stay so.
        places = [group for group in groups if name != "weight_decay" or group.get(name)] or groups
        if all(name in group and group[name] == places[0][name] for group in places):
            for group in places:
                group[name] = value


def values_held(optimizer: Any, name: str) -> list[Any]:
    """Returns each group's value, as it was before any schedule changed it."""
    groups = optimizer.param_groups
    return [group.get(f"initial_{name}", group[name]) for group in groups if group.get(name) is not None]


def keys_held(optimizer: Any, training: dict[str, Any], optimizer_class: Any) -> list[str]:
    """Returns the configured keys whose values the optimizer has. Of several groups, the highest counts."""
    groups = optimizer.param_groups

    def is_held(key: str, value: Any) -> bool:
        if key == "optim":
            return type(optimizer) is optimizer_class
        if key == "optim_kwargs":
            return all(_plain(groups[0].get(name)) == _plain(each) for name, each in (value or {}).items())
        if key in _BETAS:
            return any(betas[_BETAS.index(key)] == value for betas in values_held(optimizer, "betas"))
        return key in IN_GROUPS and max(values_held(optimizer, IN_GROUPS[key]), default=None) == value

    return [key for key in OPTIMIZER_KEYS if key in training and is_held(key, training[key])]


def _with_configured(
    optimizer_class: Any, kwargs: dict[str, Any], training: dict[str, Any]
) -> dict[str, Any]:
    """Adds the configured rate, betas and epsilon to `kwargs`. Trainer adds the weight decay."""
    accepted, kwargs = inspect.signature(optimizer_class).parameters, dict(kwargs)
    if "learning_rate" in training:
        kwargs["lr"] = training["learning_rate"]
    if "betas" in accepted and training.keys() & set(_BETAS):
        kwargs["betas"] = _betas(kwargs.get("betas", accepted["betas"].default), training)
    if "eps" in accepted and "adam_epsilon" in training:
        kwargs["eps"] = training["adam_epsilon"]
    return kwargs


def _betas(before: Any, training: dict[str, Any]) -> tuple[Any, ...]:
    """Replaces the betas that the config sets. Some optimizers have three."""
    first, second, *others = before if isinstance(before, list | tuple) else (0.9, 0.999)
    return training.get("adam_beta1", first), training.get("adam_beta2", second), *others


def _check_keywords(optimizer_class: Any, extra: dict[str, Any], training: dict[str, Any]) -> list[str]:
    if "weight_decay" in extra:
        raise InputError(
            "training.optim_kwargs.weight_decay: Trainer gives each group of parameters its own decay, "
            "so this would be ignored. Use training.weight_decay"
        )
    for key, name in (*IN_GROUPS.items(), *((key, "betas") for key in _BETAS)):
        if key in training and name in extra:
            raise InputError(f"training.optim_kwargs.{name} would replace training.{key}. Keep one of them")
    accepted = inspect.signature(optimizer_class).parameters
    for name, value in extra.items():
        if isinstance(value, str) and name in accepted and isinstance(accepted[name].default, bool):
            raise InputError(f"training.optim_kwargs.{name}: got the text {value!r}. Write true or false")
    named = [name for name, each in accepted.items() if each.kind is not each.VAR_KEYWORD]
    unknown = [
        f"training.optim_kwargs.{name}: {optimizer_class.__name__} names no such argument"
        f"{', and may ignore it' if len(named) < len(accepted) else ''}. {suggestion(name, named[1:])}"
        for name in extra
        if name not in named
    ]
    if unknown and len(named) == len(accepted):
        raise InputError(unknown[0])
    return unknown


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value

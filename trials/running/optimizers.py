"""Gives a trial the optimizer that its config asks for."""

import inspect
from typing import Any

import torch
from transformers import Trainer

from trials.errors import InputError
from trials.importing import import_object

_NAMED = {"lamb": "pytorch_optimizer:Lamb"}


def find_optimizer(name: str | None, code_folder: str) -> Any:
    """The class behind `lamb` or an import path. None for Trainer's own names."""
    reference = _NAMED.get(name or "", name or "")
    if "." not in reference and ":" not in reference:
        return None
    found = import_object(reference, code_folder)
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise InputError(f"{reference} is not a subclass of torch.optim.Optimizer")
    return found


def optimizer_keywords(
    given: dict[str, Any], optimizer_class: Any, args: Any, training: dict[str, Any]
) -> dict[str, Any]:
    """The Trainer's keywords that make its optimizer the config's, over what a script has `given`."""
    ready_made, schedule = given.get("optimizers") or (None, None)
    if ready_made is not None:
        _configure_ready_made(ready_made, schedule, training)
        return {}
    scripts_choice = None if "optim" in training else given.get("optimizer_cls_and_kwargs")
    extra = training.get("optim_kwargs", {})
    if optimizer_class is not None:
        chosen = _arguments(optimizer_class, args, training)
    elif scripts_choice is not None:
        optimizer_class, chosen = scripts_choice
        configured = _arguments(optimizer_class, args, training)
        if "learning_rate" not in training and "lr" in chosen:
            del configured["lr"]
        chosen = chosen | configured
    elif extra:
        optimizer_class, chosen = Trainer.get_optimizer_cls_and_kwargs(args, given.get("model"))
    else:
        return {"optimizer_cls_and_kwargs": None} if "optimizer_cls_and_kwargs" in given else {}
    return {"optimizer_cls_and_kwargs": (optimizer_class, chosen | extra)}


def _configure_ready_made(optimizer: Any, schedule: Any, training: dict[str, Any]) -> None:
    """Trainer ignores its arguments for an optimizer that is made already, and the record would lie."""
    for key, name in (("learning_rate", "lr"), ("weight_decay", "weight_decay")):
        held = {group.get(f"initial_{name}", group.get(name)) for group in optimizer.param_groups}
        if key not in training or training[key] in held:
            continue
        if len(held) > 1 or None in held or (schedule is not None and name == "lr"):
            raise InputError(
                f"training.{key} is {training[key]}, but the script's optimizer was made with another. "
                f'Make it with settings["training.{key}"]'
            )
        for group in optimizer.param_groups:
            group[name] = training[key]


def _arguments(optimizer_class: Any, args: Any, training: dict[str, Any]) -> dict[str, Any]:
    """The rate, and Adam's betas and epsilon where the config sets them. Trainer adds the weight decay."""
    accepted = inspect.signature(optimizer_class).parameters
    arguments = {"lr": args.learning_rate}
    if "betas" in accepted and training.keys() & {"adam_beta1", "adam_beta2"}:
        arguments["betas"] = args.adam_beta1, args.adam_beta2
    if "eps" in accepted and "adam_epsilon" in training:
        arguments["eps"] = args.adam_epsilon
    return arguments

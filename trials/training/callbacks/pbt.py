"""Carries a mutation of population-based training into the optimizer that a checkpoint has restored."""

from typing import Any

from transformers import TrainerCallback

from trials.batching.private_transformers import set_last_rates

_MUTABLE = ("weight_decay", "betas", "eps")


class PbtMixin:
    """Sets the mutated values again, after loading the donor's checkpoint has restored the donor's."""

    optimizer: Any
    add_callback: Any

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        created = super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
        self.add_callback(_Reapply([dict(group) for group in self.optimizer.param_groups]))
        return created


class _Reapply(TrainerCallback):
    def __init__(self, wanted: list[dict[str, Any]]) -> None:
        self._wanted = wanted

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        groups, schedule = kwargs["optimizer"].param_groups, kwargs["lr_scheduler"]
        for group, wanted in zip(groups, self._wanted, strict=True):
            group.update({name: wanted[name] for name in _MUTABLE if name in wanted})
            peak = wanted.get("initial_lr", wanted["lr"])
            if "initial_lr" not in group:  # This schedule only reacts to the scores.
                group["lr"] = peak
            elif group["initial_lr"] != peak:  # The rate keeps its place in the schedule.
                group["lr"] = group["lr"] * peak / group["initial_lr"] if group["initial_lr"] else peak
                group["initial_lr"] = peak
        if hasattr(schedule, "base_lrs"):
            schedule.base_lrs = [group["initial_lr"] for group in groups]
        set_last_rates(schedule, [group["lr"] for group in groups])

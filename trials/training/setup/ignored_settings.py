"""Refuses a configured value that a script's own objects would ignore, since the record would be false."""

from typing import Any

from transformers import Trainer

from trials.batching.patching import replaced
from trials.errors import InputError
from trials.training.setup.access_tracking import AccessTracker, TrackedSettings
from trials.training.setup.optimizers import OPTIMIZER_KEYS, keys_held

_SCHEDULE_KEYS = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
_IGNORED_BY = {
    **dict.fromkeys(OPTIMIZER_KEYS, "optimizer"),
    **dict.fromkeys(_SCHEDULE_KEYS, "schedule"),
    "label_smoothing_factor": "loss",
}


class IgnoredSettingsMixin:
    """Checks in a custom Trainer's first step, before any update, that the configured values are used.

    A value counts as used if the script reads it, from its settings or from `self.args`, or if the
    optimizer holds it.
    """

    args: Any
    optimizer: Any
    label_smoother: Any
    reporter: Any
    _pending_check: "_PendingCheck | None" = None

    def check_settings(
        self, settings: TrackedSettings, training: dict[str, Any], optimizer_class: Any
    ) -> None:
        self._pending_check = _PendingCheck(settings, training, optimizer_class)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        create, pending = super().create_optimizer, self._pending_check  # type: ignore[misc]
        if pending is None:
            return create(*args, **kwargs)
        is_stock = create.__func__ is Trainer.create_optimizer
        if is_stock and self.optimizer is None:
            is_configs_choice = "optim" in pending.training
            pending.used.update(OPTIMIZER_KEYS if is_configs_choice else ("optim_args", "optim_kwargs"))
        # Trainer's own code reads values that it then leaves unused.
        with replaced(self, "args", self.args if is_stock else AccessTracker(self.args, pending.used)):
            created = create(*args, **kwargs)
        pending.used.update(keys_held(self.optimizer, pending.training, pending.optimizer_class))
        return created

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        used = set() if self._pending_check is None else self._pending_check.used
        with replaced(self, "args", AccessTracker(self.args, used)):
            created = super().create_scheduler(*args, **kwargs)  # type: ignore[misc]
        if "get_warmup_steps" in used:
            used.add("warmup_steps")
        return created

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()  # type: ignore[misc]
        asked = self.args.per_device_train_batch_size
        given = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        if given not in (None, asked):
            raise InputError(
                f"the batch size is {asked}, but the script's get_train_dataloader makes batches of {given}. "
                "Make them with self.args.train_batch_size"
            )
        return loader

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step, pending = super().training_step, self._pending_check  # type: ignore[misc]
        if pending is None:
            return step(*args, **kwargs)
        self._pending_check = None
        if self.label_smoother is None:
            loss = step(*args, **kwargs)
            pending.used.add("label_smoothing_factor")
        else:
            read: set[str] = set()
            with (
                replaced(self, "args", AccessTracker(self.args, read)),
                replaced(self, "label_smoother", AccessTracker(self.label_smoother, read)),
            ):
                loss = step(*args, **kwargs)
            if read & {"label_smoothing_factor", "epsilon", "__call__"}:
                pending.used.add("label_smoothing_factor")
        pending.refuse_ignored()
        if (unread := pending.unread_own_keys()) and self.reporter is not None:
            self.reporter.notify(f"the script has not read {', '.join(unread)}, which so far has no effect")
        return loss


class _PendingCheck:
    def __init__(self, settings: TrackedSettings, training: dict[str, Any], optimizer_class: Any) -> None:
        self._settings = settings
        self.training = training
        self.optimizer_class = optimizer_class
        self.used: set[str] = set()

    def refuse_ignored(self) -> None:
        for name, part in _IGNORED_BY.items():
            key = f"training.{name}"
            if name in self.training and name not in self.used and not self._settings.was_read(key):
                raise InputError(
                    f"{key} is {self.training[name]}, but the script's own {part} would ignore it. "
                    f"{self._settings.fix(key, part)}"
                )

    def unread_own_keys(self) -> list[str]:
        # Files may be listed only so that they reach the workers.
        return [key for key in self._settings.unread() if not key.startswith(("training.", "data.files."))]

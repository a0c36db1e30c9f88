"""Gives a script's Trainer the config's values, and refuses those that its own objects would ignore."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from trials.errors import InputError
from trials.spec import TrialSpec
from trials.training.script.arguments import ScriptArguments
from trials.training.setup.access_tracking import TrackedSettings
from trials.training.setup.components import smoothing_notices
from trials.training.setup.optimizers import IN_GROUPS, choose_optimizer, find_optimizer, values_held
from trials.training.setup.trainer import complete_arguments, complete_ready_made

_TRACKERS = "transformers.integrations."


class TrainerSetup:
    def __init__(self, spec: TrialSpec, own_folder: Callable[[Any], str], notify: Callable[[str], None]):
        self._spec, self._notify = spec, notify
        self._training = fields = dict(spec.settings["training"])
        self._optimizer_class = find_optimizer(fields.get("optim"), spec.code_folder)
        if self._optimizer_class is not None:
            fields = {name: value for name, value in fields.items() if name != "optim"}
        self.arguments = ScriptArguments(fields, spec.gpus > 0, own_folder, notify)
        self.settings = _Settings(copy.deepcopy(dict(spec.settings)))
        self.has_trainer = False

    def on_built(self, trainer: Any) -> None:
        self.has_trainer = True
        self._check_names(trainer)
        trainer.known_verdict = self._spec.memory.verdict
        trainer.check_settings(self.settings, self._training, self._optimizer_class)
        self._adjust(trainer)  # The script may call `create_optimizer` or `evaluate` before it trains.

    def on_train(self, trainer: Any) -> None:
        spec = self._spec
        self._check_names(trainer)
        self.arguments.check(trainer.args, trainer.built_batch_size)
        if trainer.train_dataset is None:
            raise InputError(f"{spec.task} gives its Trainer no train_dataset")
        if trainer.eval_dataset is None and getattr(trainer, "evaluator", None) is None:
            raise InputError(
                f"{spec.task} gives its Trainer no eval_dataset, so trials cannot be compared. Pass one, or "
                "set an argument such as do_eval under script.args"
            )
        self.settings.note_reads(self.arguments.read, trainer.optimizer)
        self._adjust(trainer)
        notices = smoothing_notices(spec)
        if trainer.optimizer is not None:
            has_schedule = trainer.lr_scheduler is not None
            notices += complete_ready_made(trainer.optimizer, has_schedule, self._training, self.settings)
        complete_arguments(trainer.args, trainer.train_dataset, trainer.callback_handler.callbacks, spec)
        for each in notices:
            self._notify(each)

    def _check_names(self, trainer: Any) -> None:
        if "reporter" in vars(trainer):
            raise InputError(f"{self._spec.task} sets its Trainer's reporter, as a trial does. Rename it")

    def _adjust(self, trainer: Any) -> None:
        """Chooses the optimizer, and removes the callbacks of MLflow, W&B and the like."""
        notices: list[str] = []
        if trainer.optimizer is None:
            given = {"optimizer_cls_and_kwargs": trainer.optimizer_cls_and_kwargs, "model": trainer.model}
            trainer.optimizer_cls_and_kwargs = choose_optimizer(
                given, self._optimizer_class, trainer.args, self._training, notices
            )
        for callback in list(trainer.callback_handler.callbacks):
            if any(kind.__module__.startswith(_TRACKERS) for kind in type(callback).__mro__):
                trainer.remove_callback(callback)
                notices.append(f"the script's {type(callback).__name__} is left out of a trial")
        for each in notices:
            self._notify(each)


class _Settings(TrackedSettings):
    def note_reads(self, names: Iterable[str], optimizer: Any) -> None:
        """A script may read a value only to print it, so an optimizer that it has built must hold it too."""
        self.read.update({"script", "model", "data"})  # The command line and the environment check their own.
        for name in names:
            self.read.add(key := f"training.{name}")
            held = values_held(optimizer, IN_GROUPS[name]) if optimizer and name in IN_GROUPS else []
            if held and (value := self._tree["training"][name]) not in held:
                raise InputError(
                    f"{key} is {value}, but the script's own optimizer has {max(held)}. {self.fix(key)}"
                )

    def fix(self, key: str, part: str = "optimizer") -> str:
        return (
            f"Remove that key, and set what the script makes its {part} from under script.args or script.env"
        )

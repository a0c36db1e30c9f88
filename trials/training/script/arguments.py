"""Puts the config's values into each TrainingArguments that a script makes, before it can read them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any
from uuid import uuid4

from transformers import TrainingArguments
from transformers.trainer_utils import SchedulerType

from trials.batching.patching import replaced
from trials.errors import InputError, suggestion
from trials.training.script.private_names import direct_caller
from trials.training.setup import arguments
from trials.training.setup.user_script import is_library

FRESH_START = "the script's resume_from_checkpoint is ignored, as each trial starts afresh"
_NO_FIELDS = ("batch_size", "optim_kwargs")
_KEYS = {
    "get_warmup_steps": "warmup_steps",
    "per_device_train_batch_size": "batch_size",
    "train_batch_size": "batch_size",
}
_OWN_VALUES = "_own_values"  # of the fields that the script was not left to set
_MARK = "_job"  # It tells arguments that were made here from those that were unpickled.


class ScriptArguments:
    def __init__(
        self,
        training: Mapping[str, Any],
        use_gpu: bool,
        own_folder: Callable[[Any], str],
        notify: Callable[[str], None],
    ) -> None:
        """`own_folder` turns the script's `output_dir` into one of the job's own."""
        self._training, self._own_folder, self._notify = training, own_folder, notify
        self._mark = uuid4().hex
        self.read: set[str] = set()  # the config's keys that the script's own code has looked at
        given = {name: value for name, value in training.items() if name not in _NO_FIELDS}
        known = {*TrainingArguments.__dataclass_fields__, *given}
        self._fields = arguments.configured_fields(given, known) | arguments.owned_fields(Path(), use_gpu)
        if "num_train_epochs" in training:
            self._fields.setdefault("max_steps", -1)
        if "logging_steps" in training:
            self._fields.setdefault("logging_strategy", "steps")
        if "batch_size" in training:
            self._fields["per_device_train_batch_size"] = training["batch_size"]
        else:  # The steps are folded in later, when the script has settled both numbers.
            del self._fields["gradient_accumulation_steps"]

    @contextmanager
    def installed(self) -> Iterator[None]:
        def set_field(args: TrainingArguments, name: str, value: Any) -> None:
            if name in ("fsdp", "deepspeed") and value:
                raise InputError(arguments.SHARDED)
            if name in self._fields:
                code, is_first = direct_caller(), name not in vars(args)
                # TrainingArguments has methods, such as set_optimizer, with which a script sets fields.
                is_scripts = not is_library(code.co_filename) or code.co_name.startswith("set_")
                # A subclass may turn the config's text into an enum or the like, as transformers does.
                is_parsed = code.co_name == "__post_init__" and self._parses(name, value)
                if is_first or (is_scripts and not is_parsed):
                    self._overrule(args, name, value, is_first)
                    return
            object.__setattr__(args, name, value)

        def get_field(args: TrainingArguments, name: str) -> Any:
            if not is_library(direct_caller().co_filename):
                self.note_read(name)
            return object.__getattribute__(args, name)

        with (
            replaced(TrainingArguments, "__setattr__", set_field),
            replaced(TrainingArguments, "__getattribute__", get_field),
        ):
            yield

    def note_read(self, name: str) -> None:
        if (key := _KEYS.get(name, name)) in self._training:
            self.read.add(key)

    def _parses(self, name: str, value: Any) -> bool:
        given = self._training.get(name)
        return isinstance(given, str | list | dict) and type(value) is not type(given)

    def _overrule(self, args: TrainingArguments, name: str, value: Any, is_first: bool) -> None:
        vars(args).setdefault(_OWN_VALUES, {_MARK: self._mark})[name] = value
        if name == "output_dir":
            vars(args)[name] = self._own_folder(value)
        elif is_first:
            vars(args)[name] = deepcopy(self._fields[name])
        elif name in self._training and value != vars(args)[name]:
            self._notify(f"training.{name} replaces the {value} that the script assigns")

    def complete(self, args: TrainingArguments) -> None:
        """Makes the changes that depend on the script's own values. Call it as a Trainer takes `args`."""
        own = vars(args) | vars(args).get(_OWN_VALUES, {})
        for notice in arguments.notices(own, self._training):
            self._notify(notice)
        if own["resume_from_checkpoint"]:
            self._notify(FRESH_START)
        rows = args.per_device_train_batch_size * args.gradient_accumulation_steps
        vars(args).update(per_device_train_batch_size=rows, gradient_accumulation_steps=1)
        if own["load_best_model_at_end"] and args.metric_for_best_model is None:  # Early stopping reads it.
            vars(args).update(metric_for_best_model="loss", greater_is_better=False)
        is_constant = args.lr_scheduler_type == "constant" and "lr_scheduler_type" not in self._training
        if is_constant and self._training.get("warmup_steps"):
            vars(args)["lr_scheduler_type"] = SchedulerType.CONSTANT_WITH_WARMUP

    def check(self, args: TrainingArguments, batch_size: int) -> None:
        """Call it as training begins, with the batch size that the Trainer was built with."""
        for name in self._training.keys() - {*_NO_FIELDS}:
            if name not in vars(args):
                known = [each for each in vars(args) if not each.startswith("_")]
                raise InputError(
                    f"training.{name}: the script's {type(args).__name__} has no such field. "
                    f"{suggestion(name, known)} The script's other arguments go under script.args"
                )
        if vars(args).get(_OWN_VALUES, {}).get(_MARK) != self._mark:
            raise InputError(
                "the script's TrainingArguments were loaded, so the config's values cannot reach them. "
                "Construct them in the script"
            )
        if (args.per_device_train_batch_size, args.gradient_accumulation_steps) != (batch_size, 1):
            raise InputError("the script changes its batch size after it has built its Trainer. Do so before")

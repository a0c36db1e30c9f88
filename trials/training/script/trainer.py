"""Makes each Trainer that a script constructs a trial's, whatever its class and however it was imported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

from transformers import Trainer

from trials.batching.private_transformers import checkpoint_folder
from trials.spec import TrialSpec
from trials.training.callbacks.reporting_mixin import ReportingMixin
from trials.training.random_data import draws_undone
from trials.training.script.trainer_setup import TrainerSetup
from trials.training.setup.trainer import batching_options, trial_class


class Host(Protocol):
    """Is the running script, as its Trainers see it."""

    spec: TrialSpec
    team: Any
    setup: TrainerSetup

    @property
    def is_running(self) -> bool: ...
    def notify(self, text: str) -> None: ...
    def own_path(self, path: Any) -> Any: ...
    def on_train(self, trainer: Any, keywords: dict[str, Any]) -> Any: ...
    def on_evaluate(self, trainer: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...


class ScriptMixin:
    """Comes first among the bases, so it gets the script's calls before any override of the script's."""

    args: Any
    state: Any
    reporter: Any
    follows_stock = True
    host: Host
    given: list[Any]  # the constructor's arguments, of which a subclass may keep only processed copies
    built_batch_size: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.given = [*args, *kwargs.values()]
        super().__init__(*args, **batching_options(self.host.spec, self.host.team) | kwargs)
        self.built_batch_size = self.args.per_device_train_batch_size
        self.host.setup.on_built(self)

    def create_accelerator_and_postprocess(self) -> None:
        """Trainer's constructor calls this first, so even arguments that a subclass makes come by here."""
        self.host.setup.arguments.complete(self.args)
        super().create_accelerator_and_postprocess()  # type: ignore[misc]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if not self.host.is_running:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        names = ("resume_from_checkpoint", "trial", "ignore_keys_for_eval")
        return self.host.on_train(self, dict(zip(names, args, strict=False)) | kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        # An evaluation that the plain run lacks must not change the masks and augmentations that follow.
        is_added = self.reporter is not None and self.reporter.added_step == self.state.global_step
        with draws_undone(self) if is_added else nullcontext():
            return self.host.on_evaluate(self, super().evaluate, args, kwargs)  # type: ignore[misc]

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self.host.on_evaluate(self, super().predict, args, kwargs)  # type: ignore[misc]

    def save_model(self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if output_dir is not None and Path(output_dir) == checkpoint_folder(self):
            return super().save_model(output_dir, *args, **kwargs)  # type: ignore[misc]
        folder = self.args.output_dir if output_dir is None else str(self.host.own_path(output_dir))
        return super(ReportingMixin, self).save_model(folder, *args, **kwargs)  # type: ignore[misc]

    def push_to_hub(self, *args: Any, **kwargs: Any) -> None:
        self.host.notify("the script's push_to_hub is skipped")


_hosts: list[Host] = []


@contextmanager
def adopting(host: Host) -> Iterator[None]:
    # It is never taken away, since CPython does not give a class its inherited `__new__` back.
    Trainer.__new__ = staticmethod(_new)  # type: ignore[method-assign]
    _hosts.append(host)
    try:
        yield
    finally:
        _hosts.pop()


def _new(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if _hosts and not issubclass(cls, ScriptMixin):
        cls = type(cls.__name__, (ScriptMixin, trial_class(cls, _hosts[-1].spec)), {"host": _hosts[-1]})
    return object.__new__(cls)

"""Makes each Trainer that a script constructs a trial's, whatever its class and however it was imported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from transformers import Trainer

from trials.batching import AutoBatchMixin
from trials.batching.patching import replaced
from trials.batching.private_transformers import checkpoint_folder
from trials.spec import TrialSpec
from trials.training.callbacks.reporting_mixin import ReportingMixin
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


_hosts: list[Host] = []  # A Trainer does not hold its host, since `datasets.map` may pickle it.


class ScriptMixin:
    """Comes first among the bases, so it gets the script's calls before any override of the script's."""

    args: Any
    follows_stock = True
    built_batch_size: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        host, stock = _hosts[-1], AutoBatchMixin.__init__
        options = batching_options(host.spec, host.team)

        # They go past the constructor of a subclass that has the mixin already, which may not take them.
        def with_options(trainer: Any, *args: Any, **kwargs: Any) -> None:
            given = {name: each for name, each in options.items() if each is not None}
            stock(trainer, *args, **kwargs | given)

        with replaced(AutoBatchMixin, "__init__", with_options):
            super().__init__(*args, **kwargs)
        self.built_batch_size = self.args.per_device_train_batch_size
        host.setup.on_built(self)

    def create_accelerator_and_postprocess(self) -> None:
        """Trainer's constructor calls this first, so even arguments that a subclass makes come by here."""
        _hosts[-1].setup.arguments.complete(self.args)
        super().create_accelerator_and_postprocess()  # type: ignore[misc]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if not _hosts[-1].is_running:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        names = ("resume_from_checkpoint", "trial", "ignore_keys_for_eval")
        return _hosts[-1].on_train(self, dict(zip(names, args, strict=False)) | kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return _hosts[-1].on_evaluate(self, super().evaluate, args, kwargs)  # type: ignore[misc]

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return _hosts[-1].on_evaluate(self, super().predict, args, kwargs)  # type: ignore[misc]

    def save_model(self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if output_dir is not None and Path(output_dir) == checkpoint_folder(self):
            return super().save_model(output_dir, *args, **kwargs)  # type: ignore[misc]
        folder = self.args.output_dir if output_dir is None else str(_hosts[-1].own_path(output_dir))
        return super(ReportingMixin, self).save_model(folder, *args, **kwargs)  # type: ignore[misc]

    def push_to_hub(self, *args: Any, **kwargs: Any) -> None:
        _hosts[-1].notify("the script's push_to_hub is skipped")


@contextmanager
def adopting(host: Host) -> Iterator[None]:
    """Gives the mixins to each Trainer that is constructed in the block while the script is running."""
    # It is never taken away, since CPython does not give a class its inherited `__new__` back.
    Trainer.__new__ = staticmethod(_new)  # type: ignore[method-assign]
    _hosts.append(host)
    try:
        yield
    finally:
        _hosts.pop()


def _new(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if _hosts and _hosts[-1].is_running and not issubclass(cls, ScriptMixin):
        cls = type(cls.__name__, (ScriptMixin, trial_class(cls, _hosts[-1].spec)), {})
    return object.__new__(cls)

"""Turns a script's own pushes to the Hub and its own MLflow logging into calls that do nothing."""

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from transformers import Trainer

from trials.training.script.isolation.patches import HUB_LIBRARIES, Patches, classes_with

_CHANGES_THE_HUB = re.compile(
    r"(create|upload|preupload|delete|permanently_delete|update|move|duplicate|add|merge|super_squash)_\w+"
    r"|(batch_bucket|copy)_files|push_to_hub\w*"
)
_CHANGES_MLFLOW = re.compile(
    r"(log|create|update|delete|restore|rename|register|transition|copy|finalize|initialize|link)_\w+"
    r"|set_(?!tracking_uri|registry_uri|workspace)\w+|start_run|autolog|evaluate|get_artifact_uri"
)
_OF_A_FLAVOR = re.compile(r"log_model|log_explainer|autolog")
_LOOKS_UP = re.compile(r"get_(run|experiment|logged_model|model_version)")


class Placeholder(str):
    """Stands for the result of an ignored call. It is its own id, URL, field and context manager."""

    def __getattr__(self, name: str) -> "Placeholder":
        if name.startswith("_"):  # Pickling and the like ask for what is not there.
            raise AttributeError(name)
        return self

    def __getitem__(self, key: Any) -> str:
        return self if isinstance(key, str) else super().__getitem__(key)

    def __call__(self, *args: Any, **kwargs: Any) -> "Placeholder":
        return self

    def __enter__(self) -> "Placeholder":
        return self

    def __exit__(self, *error: object) -> None:
        return None


NOTHING = Placeholder("0" * 32)  # It has the form of a run's id, and of a version's number.


def ignore_pushes(patches: Patches, notify: Callable[[str], None]) -> None:
    def ignored(*args: Any, **kwargs: Any) -> Placeholder:
        notify("the script's push to the Hub is skipped, as in every trial")
        return NOTHING

    def patch(module: ModuleType) -> None:
        for each in classes_with("push_to_hub", module):
            if not issubclass(each, Trainer):  # Its push also saves the model.
                patches.wrap(each, "push_to_hub", ignored)
        if module.__name__ in ("huggingface_hub", "huggingface_hub.hf_api"):
            for owner in (module, *classes_with("create_repo", module)):
                _wrap_all(patches, owner, _CHANGES_THE_HUB, ignored)

    patches.for_modules(HUB_LIBRARIES, patch)


def ignore_mlflow(patches: Patches, notify: Callable[[str], None]) -> None:
    """Leaves MLflow able to search and to load. It is patched only if the script imports it."""
    run: Placeholder | None = None

    def ignored(original: Any, *args: Any, **kwargs: Any) -> Placeholder:
        nonlocal run
        notify("the script's own MLflow logging is skipped, because the sweep records each trial")
        if original.__name__.startswith(("start_run", "log_", "set_tag")):  # Each starts a run if none is.
            run = NOTHING
        return NOTHING

    def end_run(*args: Any, **kwargs: Any) -> None:
        nonlocal run
        run = None

    def looked_up(original: Any, *args: Any, **kwargs: Any) -> Any:
        return NOTHING if NOTHING in (*args, *kwargs.values()) else original(*args, **kwargs)

    wrappers: dict[str | re.Pattern[str], Callable[..., Any]] = {
        _CHANGES_MLFLOW: ignored,
        _LOOKS_UP: looked_up,
        "end_run": end_run,
        "active_run": lambda original: run,
        "last_active_run": lambda original: NOTHING,
        "get_experiment_by_name": lambda original, *args, **kwargs: original(*args, **kwargs) or NOTHING,
    }

    def patch(module: ModuleType) -> None:
        name = module.__name__
        if name in ("mlflow", "mlflow.tracking.fluent", "mlflow.tracking.client"):
            owner = next(classes_with("create_run", module), module)
            for names, wrapper in wrappers.items():
                _wrap_all(patches, owner, names, wrapper)
        elif name.count(".") == 1:
            _wrap_all(patches, module, "evaluate" if name == "mlflow.models" else _OF_A_FLAVOR, ignored)

    patches.for_modules(("mlflow",), patch)


def _wrap_all(
    patches: Patches, owner: Any, names: str | re.Pattern[str], wrapper: Callable[..., Any]
) -> None:
    for name, value in list(vars(owner).items()):
        if re.fullmatch(names, name) and callable(value):
            patches.wrap(owner, name, wrapper)

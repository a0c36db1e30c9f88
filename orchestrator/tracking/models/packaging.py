"""Wraps a winner's folder as an MLflow model, and proves that a stored one answers."""

import json
import shutil
import warnings
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import trials
from trials.prediction.model_info import trained_with_kernels
from trials.prediction.package_check import load_problem
from trials.snapshot import hash_file

WEIGHTS = Path("artifacts", "model")
# A custom Trainer's package has this file, with the hashes of the model's files and its evaluation.
SCORED, SCORED_FORMAT = "scored.json", 1
_NEEDED_BY_CUSTOM = ("mlflow", "torch", "transformers", "safetensors")
_LIBRARY_BY_FILE = {"adapter_config.json": "peft", "modules.json": "sentence-transformers"}
_NEEDED = (
    "mlflow",
    "torch",
    "transformers",
    "accelerate",
    "safetensors",
    "sentencepiece",
    "numpy",
    "pandas",
    "psutil",
    "jinja2",
)


class DoesNotLoad(Exception):
    """A packaged model cannot be loaded, or gives no prediction."""


def package(weights: Path, target: Path) -> None:
    """Saves the model with a copy of the inference code, so that it is served without this project."""
    needed = (*_NEEDED, "kernels") if trained_with_kernels(weights) else _NEEDED
    _save(weights, target, "served_model.py", needed, [str(Path(trials.__file__).parent)])


def package_custom(weights: Path, target: Path, evaluation: dict[str, Any]) -> None:
    """Saves a custom Trainer's folder as it was scored. No flavor could know how to prepare its inputs."""
    libraries = [library for name, library in _LIBRARY_BY_FILE.items() if any(weights.rglob(name))]
    _save(weights, target, "folder_model.py", (*_NEEDED_BY_CUSTOM, *libraries), None)
    content = {"format": SCORED_FORMAT, "files": _hashes(weights), "evaluation": evaluation}
    (target / SCORED).write_text(json.dumps(content))


def read_evaluation(folder: Path) -> dict[str, Any]:
    """Returns a custom Trainer's stored evaluation, once the model's files prove to be those that got it."""
    try:
        content, found = json.loads((folder / SCORED).read_bytes()), _hashes(folder / WEIGHTS)
        differing = sorted(dict(content["files"].items() ^ found.items()))
    except (OSError, ValueError, KeyError) as error:
        raise DoesNotLoad(f"its {SCORED} cannot be read ({error})") from error
    if differing:
        raise DoesNotLoad(f"its {differing[0]} is not as it was scored")
    return content["evaluation"]


def _hashes(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): hash_file(path) for path in files}


def _save(weights: Path, target: Path, script: str, needed: tuple[str, ...], code: list[str] | None) -> None:
    import mlflow.pyfunc

    shutil.rmtree(target, ignore_errors=True)
    # It warns that it found no signature, which would allow only one kind of input.
    with warnings.catch_warnings(record=True):
        mlflow.pyfunc.save_model(
            str(target),
            python_model=str(Path(__file__).with_name(script)),
            artifacts={WEIGHTS.name: str(weights)},
            code_paths=code,
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in needed],
            signature=False,
        )


def model_loader() -> Callable[[str], Any]:
    """Returns MLflow's loader, for a worker, whose own code does not import MLflow."""
    import mlflow.pyfunc

    return mlflow.pyfunc.load_model


def smoke_test(folder: Path, is_custom: bool = False) -> None:
    """Loads a package in this process."""
    if is_custom:
        read_evaluation(folder)
    if problem := load_problem(model_loader(), folder, None if is_custom else WEIGHTS):
        raise DoesNotLoad(problem)

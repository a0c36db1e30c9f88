"""Wraps a winner's folder as an MLflow model, and proves that a stored one answers."""

import shutil
import warnings
from importlib.metadata import version
from pathlib import Path

import trials
from trials.prediction.model_info import InferenceOptions, inference_options, trained_with_kernels

WEIGHTS = Path("artifacts", "model")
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
_EXAMPLES = {
    "text": "Does this model answer?",
    "words": ["Does", "this", "model", "answer", "?"],
    "prompt": [{"role": "user", "content": "Does this model answer?"}],
}


class DoesNotLoad(Exception):
    """A packaged model cannot be loaded, or gives no prediction."""


def package(weights: Path, target: Path) -> None:
    """Saves the model with a copy of the inference code, so that it is served without this project."""
    import mlflow.pyfunc

    needed = (*_NEEDED, "kernels") if trained_with_kernels(weights) else _NEEDED
    shutil.rmtree(target, ignore_errors=True)
    # It warns that it found no signature, which would allow only one kind of input.
    with warnings.catch_warnings(record=True):
        mlflow.pyfunc.save_model(
            str(target),
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={WEIGHTS.name: str(weights)},
            code_paths=[str(Path(trials.__file__).parent)],
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in needed],
            signature=False,
        )


def smoke_test(folder: Path) -> None:
    import mlflow.pyfunc

    try:
        roles = inference_options(folder / WEIGHTS, InferenceOptions()).head.roles
        row = {role.name: _EXAMPLES[role.kind] for role in roles if role.required}
        answer = mlflow.pyfunc.load_model(str(folder)).predict([row])
    except Exception as error:
        raise DoesNotLoad(" ".join(str(error).split())[:300]) from error
    if "error" in answer:
        raise DoesNotLoad(answer["error"][0])

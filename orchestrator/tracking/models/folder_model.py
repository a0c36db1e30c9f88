"""Hands out the folder of a custom Trainer's registered model. MLflow stores this script with the model."""

from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class SavedFolder(PythonModel):
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        self.folder = context.artifacts["model"]

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        raise MlflowException.invalid_parameter_value(
            "A custom Trainer made this model, and only its script knows how to prepare inputs for it. Load "
            f"the folder {self.folder} with the model's own library. It is unwrap_python_model().folder"
        )


set_model(SavedFolder())

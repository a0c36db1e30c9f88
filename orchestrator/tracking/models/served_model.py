"""Loads a registered model. MLflow stores this script with the model."""

from typing import Any

from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class SweptModel(PythonModel):
    _skip_type_hint_validation = True  # It takes lists and data frames alike.

    def load_context(self, context: Any) -> None:
        from trials.inference.predicting.serving import Served

        self._served = Served(context.artifacts["model"])

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        return self._served.predict(model_input)


set_model(SweptModel())

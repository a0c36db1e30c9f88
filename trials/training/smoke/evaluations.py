"""Shortens the evaluations that a script makes after its training, so that the smoke test gets past them."""

from collections.abc import Callable
from typing import Any

import numpy
from transformers.trainer_utils import PredictionOutput, has_length

from trials.batching.patching import replaced
from trials.training.script.final_evaluation import data_argument
from trials.training.smoke.rows import pick
from trials.units import MB

MAX_REPEATED_BYTES = 256 * MB


def shortened(trainer: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `evaluate` or `predict` on a few rows, and repeats the predictions to give one for each row."""
    keyword, data = data_argument(args, kwargs)
    try:
        if data is None or isinstance(data, str):
            with replaced(trainer, "eval_dataset", _few(trainer.eval_dataset)):
                return method(*args, **kwargs)
        few = _few(data)
        result = method(*args, **kwargs | {keyword: few}) if keyword else method(few, *args[1:], **kwargs)
    except Exception:  # Its metrics may need every row.
        return method(*args, **kwargs)
    if not (isinstance(result, PredictionOutput) and has_length(data)):
        return result
    predictions, labels = _repeated((result.predictions, result.label_ids), len(data))
    return PredictionOutput(predictions, labels, result.metrics)


def _few(data: Any) -> Any:
    if isinstance(data, dict):
        return type(data)({name: _few(each) for name, each in data.items()})
    return None if data is None else pick(data, []).of(data, 0)


def _repeated(value: Any, rows: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_repeated(each, rows) for each in value)
    if isinstance(value, numpy.ndarray) and value.ndim and value[:1].nbytes * rows <= MAX_REPEATED_BYTES:
        return numpy.resize(value, (rows, *value.shape[1:]))
    return value

"""Finds the test metrics among the evaluations that a script makes after its training."""

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trials.batching.patching import replaced
from trials.training.callbacks.reporter import real_metrics
from trials.training.saving.weights import checksum
from trials.training.script.private_names import fingerprint_of

_SEEN_DATA = re.compile(r"(^|[\W_])(train(ing)?|dev|val|valid|validation)($|[\W_])", re.IGNORECASE)
_TEST_DATA = re.compile("test|predict", re.IGNORECASE)
_EVALUATORS = "sentence_transformers.base.evaluation.evaluator"


def data_argument(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[str | None, Any]:
    """Returns the data of an `evaluate` or `predict` call, and its keyword unless it came first."""
    if args:
        return None, args[0]
    return next(((name, each) for name, each in kwargs.items() if name.endswith("dataset")), (None, None))


class FinalEvaluation:
    def __init__(self, trainer: Any) -> None:
        """Call it while the Trainer has the saved weights."""
        self.metrics: dict[str, float] = {}
        self.has_other_weights = False  # An evaluation on other data was of a model that is not the saved.
        self._is_named_test = False
        self._checksum = checksum(trainer.model)
        self._seen = [*_sets(trainer.train_dataset), *_sets(trainer.eval_dataset)]
        self._seen += [each for given in trainer.given for each in _sets(given) if hasattr(each, "__len__")]
        own = getattr(trainer, "evaluator", None)
        self._own_evaluators = [own, *getattr(own, "evaluators", ())]
        self._evaluators_keys: set[str] | None = None  # inside a Trainer's evaluation

    def run(self, trainer: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Makes the script's call of `evaluate` or `predict`."""
        if self._evaluators_keys is not None:  # It calls itself for each named set.
            return method(*args, **kwargs)
        keys: set[str] = set()
        with replaced(self, "_evaluators_keys", keys):
            result = method(*args, **kwargs)
        data = data_argument(args, kwargs)[1]
        data = trainer.eval_dataset if data is None else data
        if isinstance(data, str) or any(map(self._was_seen, _sets(data))):
            return result
        metrics = result if isinstance(result, Mapping) else getattr(result, "metrics", None) or {}
        timed = (name.removesuffix("_runtime") for name in metrics if name.endswith("_runtime"))
        usual = "test" if method.__name__ == "predict" else "eval"
        prefix = kwargs.get("metric_key_prefix") or (usual if isinstance(data, dict) else next(timed, usual))
        found = {name.removeprefix(f"{prefix}_"): each for name, each in real_metrics(metrics).items()}
        # The Trainer's own evaluator has scored its validation data, whatever data the call names.
        self._offer(prefix, trainer.model, {name: each for name, each in found.items() if name not in keys})
        return result

    @contextmanager
    def watching_evaluators(self) -> Iterator[None]:
        """Sees the evaluators of sentence-transformers, which a script calls without its Trainer."""
        if _EVALUATORS not in sys.modules:
            yield
            return
        base = sys.modules[_EVALUATORS].BaseEvaluator
        store = base.store_metrics_in_model_card_data

        def watched(evaluator: Any, model: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
            name = getattr(evaluator, "name", "") or ""
            if self._evaluators_keys is not None:
                self._evaluators_keys.update(metrics)
            elif not any(evaluator is each for each in self._own_evaluators):
                found = {key.removeprefix(f"{name}_"): each for key, each in real_metrics(metrics).items()}
                self._offer(name, model, found)
            return store(evaluator, model, metrics, *args, **kwargs)

        with replaced(base, "store_metrics_in_model_card_data", watched):
            yield

    def _offer(self, name: str, model: Any, metrics: dict[str, float]) -> None:
        is_named_test = bool(_TEST_DATA.search(name))
        if not metrics or (not is_named_test and (self._is_named_test or _SEEN_DATA.search(name))):
            return
        if math.isclose(checksum(model), self._checksum, rel_tol=1e-12):
            self.metrics, self._is_named_test = metrics, is_named_test
        else:
            self.has_other_weights = True

    def _was_seen(self, data: Any) -> bool:
        fingerprint = fingerprint_of(data)
        return any(
            data is each or (fingerprint and fingerprint == fingerprint_of(each)) for each in self._seen
        )


def _sets(data: Any) -> list[Any]:
    return list(data.values()) if isinstance(data, dict) else [] if data is None else [data]

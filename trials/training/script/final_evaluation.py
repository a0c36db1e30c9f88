"""Finds the test metrics among the evaluations that a script makes after its training."""

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy
from datasets.fingerprint import Hasher

from trials.batching.patching import replaced
from trials.training.callbacks.reporter import real_metrics
from trials.training.callbacks.run_metadata import data_sets
from trials.training.random_data import collated_singly, draws_undone
from trials.training.saving.weights import checksum_in_use

# So many rows of an evaluation are sought among so many of each training and validation set.
ROWS_SOUGHT, ROWS_SEARCHED = 32, 2000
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
        self._trainer = trainer
        self.is_named_test = False
        self._checksum, self._disabled = checksum_in_use(trainer.model), _has_disabled_adapters(trainer.model)
        self._seen = [*data_sets(trainer.train_dataset), *data_sets(trainer.eval_dataset)]
        self._own_evaluators = list(_evaluators_in(getattr(trainer, "evaluator", None)))
        self._by_evaluator: dict[str, dict[str, float]] = {}
        self._evaluators_keys: set[str] | None = None  # inside a Trainer's evaluation

    @property
    def is_evaluating(self) -> bool:
        return self._evaluators_keys is not None

    def run(self, trainer: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Makes the script's call of `evaluate` or `predict`."""
        if self.is_evaluating:  # It calls itself for each named set.
            return method(*args, **kwargs)
        keys: set[str] = set()
        loaders, loop = [], trainer.evaluation_loop

        def evaluation_loop(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
            loaders.append(dataloader)
            return loop(dataloader, *args, **kwargs)

        with replaced(self, "_evaluators_keys", keys), replaced(trainer, "evaluation_loop", evaluation_loop):
            result = method(*args, **kwargs)
        data = data_argument(args, kwargs)[1]
        data = trainer.eval_dataset if data is None else data
        if isinstance(data, str) or any(each is seen for each in data_sets(data) for seen in self._seen):
            return result
        if _are_placeholders(getattr(result, "label_ids", None)):
            return result
        metrics = result if isinstance(result, Mapping) else getattr(result, "metrics", None) or {}
        timed = (name.removesuffix("_runtime") for name in metrics if name.endswith("_runtime"))
        usual = "test" if method.__name__ == "predict" else "eval"
        prefix = kwargs.get("metric_key_prefix") or (usual if isinstance(data, dict) else next(timed, usual))
        found = {name.removeprefix(f"{prefix}_"): each for name, each in real_metrics(metrics).items()}
        # The Trainer's own evaluator has scored its validation data, whatever data the call names.
        found = {name: each for name, each in found.items() if name not in keys}
        if found and not any(map(self._has_seen_rows, loaders)) and self._accepts(prefix, trainer.model):
            self.metrics, self._by_evaluator = found, {}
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
            if self._evaluators_keys is not None:
                self._evaluators_keys.update(metrics)
            elif _data_of(evaluator) not in map(_data_of, self._own_evaluators):
                self._on_evaluator(getattr(evaluator, "name", "") or "", model, real_metrics(metrics))
            return store(evaluator, model, metrics, *args, **kwargs)

        with replaced(base, "store_metrics_in_model_card_data", watched):
            yield

    def _on_evaluator(self, name: str, model: Any, metrics: dict[str, float]) -> None:
        """Keeps the metrics of all, since a sequence may end with its least, as with Matryoshka's sizes."""
        was_named_test = self.is_named_test
        if not (metrics and self._accepts(name, model)):
            return
        found = self._by_evaluator if self.is_named_test == was_named_test else {}
        self._by_evaluator = found = found | {name: metrics}
        prefix = f"{name}_" if len(found) == 1 else ""
        self.metrics = {key.removeprefix(prefix): each[key] for each in found.values() for key in each}

    def _accepts(self, name: str, model: Any) -> bool:
        """Says whether an evaluation of other data, which has that name, is to give the test metrics."""
        is_named_test = bool(_TEST_DATA.search(name))
        if not is_named_test and (self.is_named_test or _SEEN_DATA.search(name)):
            return False
        is_saved = math.isclose(checksum_in_use(model), self._checksum, rel_tol=1e-12)
        if not is_saved or _has_disabled_adapters(model) != self._disabled:
            self.has_other_weights = True
            return False
        self.is_named_test = is_named_test
        return True

    def _has_seen_rows(self, loader: Any) -> bool:
        """Finds a copy or a part of the training or validation data, which is another object."""
        rows = self._hashes(lambda: loader, ROWS_SOUGHT)
        return sum(each in self._seen_rows for each in rows) > len(rows) / 2

    @cached_property
    def _seen_rows(self) -> set[str]:
        make = self._trainer.get_eval_dataloader
        return {row for each in self._seen for row in self._hashes(partial(make, each), ROWS_SEARCHED)}

    def _hashes(self, make_loader: Callable[[], Any], count: int) -> list[str]:
        """Hashes the first rows as the model gets them, as far as they can be collated one by one."""
        hashes = []
        with draws_undone(self._trainer), suppress(Exception):
            for batch in islice(collated_singly(make_loader(), count), count):
                hashes.append(Hasher.hash(dict(batch)))
        return hashes


def _are_placeholders(labels: Any) -> bool:
    """Finds data without answers, which a script has given one label throughout so that it can predict."""
    return isinstance(labels, numpy.ndarray) and len(labels) > 1 and bool((labels == labels.flat[0]).all())


def _has_disabled_adapters(model: Any) -> bool:
    return any(getattr(each, "disable_adapters", None) is True for each in model.modules())


def _evaluators_in(evaluator: Any) -> Iterator[Any]:
    if evaluator is not None:
        yield evaluator
        for each in getattr(evaluator, "evaluators", ()):
            yield from _evaluators_in(each)


def _data_of(evaluator: Any) -> Any:
    """Returns what is alike in two evaluators of the same texts."""
    lists = (each for name, each in vars(evaluator).items() if not re.search("^csv_|_names$", name))
    rows = (list(each) for each in lists if isinstance(each, Sequence) and not isinstance(each, str))
    texts = [each for each in rows if each and isinstance(each[0], str | dict)]
    return texts if texts else id(evaluator)

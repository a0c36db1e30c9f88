"""Predicts chunks of rows, in the command's own process or in an actor of Ray Data."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trials.errors import InputError
from trials.prediction.model_info import InferenceOptions, fingerprint


@dataclass(frozen=True)
class WorkerSpec:
    folder: Path
    fingerprint: str
    usage: InferenceOptions
    memory_limit: int | None


@dataclass(frozen=True)
class Predicted:
    """One chunk's results, and what they took."""

    results: list[dict[str, Any]]
    rows_by_micro_batch_size: Counter[int]
    oom_count: int
    worker: str


def settled_size(rows_by_micro_batch_size: Counter[int]) -> int:
    """The size of the median row's pass, or 0 if no row has run."""
    seen = 0
    for size, rows in sorted(rows_by_micro_batch_size.items()):
        seen += rows
        if 2 * seen >= rows_by_micro_batch_size.total():
            return size
    return 0


class ChunkPredictor:
    def __init__(self, folder: Path, job: WorkerSpec, name: str) -> None:
        import transformers

        from trials.prediction.predictor import Predictor

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._predictor = Predictor(folder, job.usage, job.memory_limit)
        self._name = name

    def __call__(self, rows: list[dict[str, Any]]) -> Predicted:
        predictor = self._predictor
        sizes, oom_count = predictor.rows_by_micro_batch_size, predictor.oom_count
        results = list(predictor.predict(rows))
        return Predicted(
            results, predictor.rows_by_micro_batch_size - sizes, predictor.oom_count - oom_count, self._name
        )


class RemotePredictor:
    """Rows and results travel as JSON, so that Arrow has no types to guess."""

    def __init__(self, job: WorkerSpec, pieces: Sequence[tuple[str, Any]]) -> None:
        """`pieces` are the model's files in the object store, for a node that cannot see its folder."""
        self._job = job
        self._pieces = pieces
        self._predict: Callable[[list[dict[str, Any]]], Predicted] | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        return {"answer": [json.dumps(self._answer(json.loads(rows))) for rows in batch["rows"]]}

    def _answer(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        try:
            # Not in the constructor, whose errors Ray reports as the death of an actor.
            self._predict = self._predict or self._load()
        except InputError as error:
            return {"refusal": str(error)}
        predicted = self._predict(rows)
        return vars(predicted) | {"rows_by_pass_size": list(predicted.rows_by_micro_batch_size.items())}

    def _load(self) -> ChunkPredictor:
        import ray

        job, name = self._job, f"{ray.get_runtime_context().get_node_id()}/{os.getpid()}"
        if _holds_model(job):
            return ChunkPredictor(job.folder, job, name)
        with tempfile.TemporaryDirectory() as copy:
            for file_name, piece in self._pieces:
                with Path(copy, file_name).open("ab") as file:
                    file.write(ray.get(piece))
            return ChunkPredictor(Path(copy), job, name)


def _holds_model(job: WorkerSpec) -> bool:
    try:
        return fingerprint(job.folder) == job.fingerprint
    except OSError:
        return False

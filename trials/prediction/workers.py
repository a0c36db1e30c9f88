"""Predicts chunks of rows, in the command's own process or in an actor of Ray Data."""

import contextlib
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trials.errors import InputError
from trials.hidden_gpus import hide_gpus
from trials.prediction.model_info import InferenceOptions, fingerprint, model_files


@dataclass(frozen=True)
class WorkerSpec:
    folder: Path
    fingerprint: str
    options: InferenceOptions
    memory_limit: int | None


@dataclass(frozen=True)
class Predicted:
    """Holds one chunk's results, and how they were batched."""

    results: list[dict[str, Any]]
    rows_by_micro_batch_size: Counter[int]
    oom_count: int
    worker: str


class ChunkPredictor:
    def __init__(self, folder: Path, spec: WorkerSpec, name: str) -> None:
        import transformers

        from trials.prediction.predictor import Predictor

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._predictor = Predictor(folder, spec.options, spec.memory_limit)
        self._name = name

    def __call__(self, rows: list[dict[str, Any]]) -> Predicted:
        predictor = self._predictor
        sizes, oom_count = predictor.rows_by_micro_batch_size, predictor.oom_count
        results = list(predictor.predict(rows))
        return Predicted(
            results, predictor.rows_by_micro_batch_size - sizes, predictor.oom_count - oom_count, self._name
        )


@dataclass
class RemotePredictor:
    """Maps pickled chunks to pickled answers, so that Arrow has no types to guess."""

    spec: WorkerSpec
    # These are the model's files in the object store, for a node that cannot see its folder.
    file_parts: Sequence[tuple[str, Any]]

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        try:
            return {"answer": [pickle.dumps(self._predict(pickle.loads(rows))) for rows in batch["rows"]]}
        except InputError as error:
            return {"answer": [pickle.dumps(error)]}

    @cached_property
    def _predict(self) -> ChunkPredictor:
        """Loads the model on first use, because Ray reports a constructor's error as an actor's death."""
        import ray

        if not ray.get_gpu_ids():
            hide_gpus()
        spec, name = self.spec, f"{ray.get_runtime_context().get_node_id()}/{os.getpid()}"
        with contextlib.suppress(OSError):
            if fingerprint(model_files(spec.folder)) == spec.fingerprint:
                return ChunkPredictor(spec.folder, spec, name)
        with tempfile.TemporaryDirectory() as copy:
            for file_name, part in self.file_parts:
                with Path(copy, file_name).open("ab") as file:
                    file.write(ray.get(part))
            return ChunkPredictor(Path(copy), spec, name)

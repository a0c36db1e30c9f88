"""Runs one `predict` job, or the rest of it."""

import os
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

from orchestrator.cluster.embedded.node import cluster_address
from orchestrator.predicting.inputs import Input, ReadOptions, Row
from orchestrator.predicting.journal import Journal, Record
from orchestrator.predicting.model_source import model_folder
from orchestrator.predicting.outputs import check_output, write_output
from orchestrator.predicting.progress import progress
from orchestrator.predicting.ray_data import ClusterFailed, attached
from orchestrator.report.terminal import Terminal
from orchestrator.signals import Interrupted
from trials.prediction.model_info import (
    InferenceOptions,
    fingerprint,
    inference_options,
    is_from_a_custom_trainer,
    model_files,
)
from trials.prediction.workers import ChunkPredictor, Predicted, WorkerSpec

# Rows are sorted by length within a chunk, and a kill loses the chunk in hand.
CHUNK_ROWS = 1024
GENERATING_CHUNK_ROWS = 128


class Unfinished(Exception):
    """The job stopped through no fault of its input, and can be run again."""


@dataclass(frozen=True)
class PredictRequest:
    model: str
    input: Path
    output: Path
    options: InferenceOptions
    reading: ReadOptions
    memory_limit: int | None
    tracking_uri: str | None
    ray_address: str | None
    restart: bool


def run_job(request: PredictRequest, terminal: Terminal) -> int:
    """Runs or resumes a job, and returns the number of rows that failed."""
    check_output(request.output, request.input)
    journal = Journal(request.output)
    try:
        with journal.locked(), model_folder(request.model, request.tracking_uri) as folder:
            _Run(request, folder, journal, terminal).finish()
    except Interrupted:
        if journal.done:
            terminal.say(f"{journal.done:,} rows are saved. Run the same command to go on.")
        raise
    except (OSError, ClusterFailed) as error:
        raise Unfinished(
            f"{error}. {journal.done:,} rows are saved: put this right, and run the same command to go on"
        ) from error
    return journal.failed


class _Run:
    def __init__(self, request: PredictRequest, folder: Path, journal: Journal, terminal: Terminal) -> None:
        self._request = request
        self._journal = journal
        self._terminal = terminal
        options = inference_options(folder, request.options)
        if is_from_a_custom_trainer(folder):
            terminal.warn(
                f"a custom Trainer saved this model, but it runs as {options.task}, without the script's own "
                "preparation of texts or outputs. Give the script's length as --max-length"
            )
        self._input = Input(request.input, options, request.reading)
        self._spec = WorkerSpec(folder, fingerprint(model_files(folder)), options, request.memory_limit)
        self._chunk_rows = GENERATING_CHUNK_ROWS if options.head.generates else CHUNK_ROWS
        self._sizes: Counter[int] = Counter()
        self._oom_count = 0
        self._workers: set[str] = set()

    def finish(self) -> None:
        journal, spec = self._journal, self._spec
        for warning in self._input.warnings:
            self._terminal.warn(warning)
        job = {"input": self._input.fingerprint, "model": spec.fingerprint, "options": asdict(spec.options)}
        journal.resume(job, self._request.restart)
        if journal.done:
            self._terminal.say(f"Resuming after row {journal.done:,}")
        if journal.done < self._input.count:
            self._predict()
        write_output(self._request.output, journal.records)
        journal.remove()
        self._report()

    def _predict(self) -> None:
        journal, total = self._journal, self._input.count
        with ExitStack() as stack:
            show = stack.enter_context(progress(self._terminal, journal.done, total))
            # The rows are read twice, so that they need not be held while a cluster works on them.
            chunks = self._chunks(journal.done)
            for predicted, rows in zip(self._predictions(stack), chunks, strict=True):
                numbered = enumerate(zip(rows, predicted.results, strict=True), journal.done + 1)
                journal.append(self._record(number, row, result) for number, (row, result) in numbered)
                self._sizes += predicted.rows_by_micro_batch_size
                self._oom_count += predicted.oom_count
                self._workers.add(predicted.worker)
                show(journal.done)

    def _predictions(self, stack: ExitStack) -> Iterator[Predicted]:
        spec, done = self._spec, self._journal.done
        chunks = (list(map(self._input.for_model, rows)) for rows in self._chunks(done))
        start = f"Predicting {self._input.count - done:,} rows ({spec.options.task}) on"
        address = cluster_address(self._request.ray_address)
        if address is None:
            self._terminal.say(f"{start} this machine")
            return map(ChunkPredictor(spec.folder, spec, "local"), chunks)
        stack.enter_context(self._terminal.redirected_to(Path(os.devnull)))  # Ray keeps its own logs.
        devices = stack.enter_context(attached(address))
        self._terminal.say(
            f"{start} the Ray cluster at {address}, with up to {_many(devices.count, devices.kind)}"
        )
        return devices.predict(spec, chunks)

    def _chunks(self, skipped: int) -> Iterator[list[Row]]:
        rows = islice(self._input.rows(), skipped, None)
        while chunk := list(islice(rows, self._chunk_rows)):
            yield chunk

    def _record(self, number: int, row: Row, result: Record) -> Record:
        taken = {"row", "error", *self._spec.options.head.result_names}
        names = ((role, name.strip()) for role, name in self._input.columns.items())
        given = {f"input_{name}" if name in taken else name: row[role] for role, name in names}
        return {"row": number, **given, **result}

    def _report(self) -> None:
        journal, result = self._journal, self._terminal.result
        result(f"Wrote {_many(journal.done, 'row')} to {self._request.output}")
        if sizes := self._sizes:
            result(
                f"Settled batch size: {statistics.median_low(sizes.elements())} "
                f"(micro-batches of {min(sizes)} to {max(sizes)} rows, by length). "
                f"Ran out of memory {_many(self._oom_count, 'time')}"
            )
        if self._workers - {"local"}:
            nodes = {worker.partition("/")[0] for worker in self._workers}
            result(f"Ran in {_many(len(self._workers), 'worker')} on {_many(len(nodes), 'node')}")
        if first := journal.first_failure:
            self._terminal.say(
                f"{_many(journal.failed, 'row')} failed, with an error in place of results. "
                f"The first is row {first['row']}: {first['error']}"
            )


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""Streams rows through a transformers pipeline, a window at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.pipelines.base import ChunkPipeline

from trials.batching.memory import oom
from trials.inference.batcher import AdaptiveBatcher, Item
from trials.inference.errors import RowTooLarge
from trials.inference.pipeline_batches import batches_for
from trials.inference.pipeline_calls import Call, Calls
from trials.inference.token_budget import limit_in_bytes

WINDOW_ROWS = 1024
READ_ROWS = 64
WINDOW_BYTES = 64 * 2**20  # of model inputs, which images and sound reach first


def run_pipeline(
    pipe: Any,
    inputs: Iterable[Any],
    *,
    memory_limit: int | str | None = None,
    errors: Literal["raise", "yield"] = "raise",
    window: int = WINDOW_ROWS,
    **options: Any,
) -> Iterator[Any]:
    """Yields `pipe(row, **options)` for each row, in order, reading at most `window` rows ahead.

    `memory_limit`, such as "2GB", includes the weights. A row that does not fit even alone raises
    RowTooLarge after the rows before it; with `errors="yield"`, that error stands in its place.
    """
    if isinstance(inputs, str | Mapping):
        raise TypeError("run_pipeline takes an iterable of rows. Put a single one in a list")
    if errors not in ("raise", "yield"):
        raise ValueError(f"errors is {errors!r}. Write 'raise' or 'yield'")
    if window < 1:
        raise ValueError(f"window is {window}. It must be at least 1 row")
    if "batch_size" in options:
        raise TypeError("run_pipeline finds the batch size itself. Remove batch_size, or set memory_limit")
    stream = _Stream(pipe, options, limit_in_bytes(memory_limit))
    return stream.results(iter(inputs), window, raises=errors == "raise")


@dataclass(slots=True)
class _Row:
    given: Any
    call: Call
    # For each of the call's inputs, its pieces. A long text or a set of candidate labels makes several.
    pieces: list[list[Item]]
    waiting: int
    outputs: dict[int, Any] = field(default_factory=dict)  # by the piece's place in the window
    result: Any = None


class _Stream:
    def __init__(self, pipe: Any, options: Mapping[str, Any], limit: int | None) -> None:
        self._pipe = pipe
        self._calls = Calls(pipe, options)
        self._batches = batches_for(pipe)
        self._passes = AdaptiveBatcher(pipe.model, limit)
        self._is_limited = limit is not None
        self._is_chunked = isinstance(pipe, ChunkPipeline)
        # Features take eight times the room as lists. Other results are far smaller than the model's outputs.
        self._finishes_late = isinstance(pipe, transformers.FeatureExtractionPipeline)

    def results(self, inputs: Iterator[Any], window: int, raises: bool, done: int = 0) -> Iterator[Any]:
        while True:
            taken: list[Any] = []
            try:
                if not (rows := self._read(inputs, window, taken)):
                    return
                self._run(rows, done)
            except Exception as error:
                if window == 1 and taken:
                    error.add_note(f"It was raised by the input at index {done}.")
                elif oom.classify(error) is None:  # the rows before a bad one still get their results
                    yield from self.results(iter(taken), 1, raises, done)
                raise
            done += len(rows)
            rows.reverse()
            while rows:
                row = rows.pop()
                if raises and isinstance(row.result, RowTooLarge):
                    raise row.result
                yield self._finish(row) if row.outputs else row.result

    def _read(self, inputs: Iterator[Any], window: int, taken: list[Any]) -> list[_Row]:
        """`taken` gets the inputs as they come, so that an error loses none."""
        rows: list[_Row] = []
        size = 0
        while size < WINDOW_BYTES:
            taken.extend(islice(inputs, min(READ_ROWS, window - len(rows))))
            if not (some := taken[len(rows) :]):
                break
            calls = [self._calls.begin(given) for given in some]
            prepared = iter(self._batches.preprocess(calls))
            for given, call in zip(some, calls, strict=True):
                pieces = [self._pieces(next(prepared), call) for _ in call.inputs]
                rows.append(_Row(given, call, pieces, waiting=sum(map(len, pieces))))
                size += sum(_bytes_in(piece.content) for each in pieces for piece in each)
        return rows

    def _pieces(self, prepared: Any, call: Call) -> list[Item]:
        items = prepared if self._is_chunked else [prepared]
        return [self._batches.piece(item, call.forward) for item in items]

    def _run(self, rows: list[_Row], first_index: int) -> None:
        placed = [(at, piece) for at, row in enumerate(rows) for some in row.pieces for piece in some]
        forward = partial(self._batches.forward, parameters=rows[0].call.forward)
        for place, output in self._passes.run([piece for _, piece in placed], forward):
            if self._is_limited:  # a view would keep the pass's outputs alive, and counted
                output = recursively_apply(torch.clone, output)
            at = placed[place][0]
            row = rows[at]
            if isinstance(output, RowTooLarge):
                row.result = RowTooLarge(first_index + at, output.length, output.cause)
                row.outputs.clear()
            elif row.result is None:
                row.outputs[place] = output
                row.waiting -= 1
                if not (row.waiting or self._finishes_late):
                    row.result = self._finish(row)

    def _finish(self, row: _Row) -> Any:
        outputs = iter([row.outputs.pop(place) for place in sorted(row.outputs)])
        results = []
        for pieces in row.pieces:
            own = [next(outputs) for _ in pieces]
            if self._is_chunked:
                for output in own:
                    output.pop("is_last")
            results.append(
                self._pipe.postprocess(own if self._is_chunked else own[0], **row.call.postprocess)
            )
        return self._calls.finish(row.given, results)


def _bytes_in(item: Any) -> int:
    values = item.values() if isinstance(item, dict) else [item]
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))

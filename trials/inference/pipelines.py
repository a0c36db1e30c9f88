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
from trials.batching.microbatch.batch import tensors_in
from trials.inference.batcher import AdaptiveBatcher, Item
from trials.inference.errors import RowTooLarge
from trials.inference.pipeline_batches import BatchedForward, BatchedGeneration
from trials.inference.pipeline_calls import Call, Calls
from trials.inference.token_budget import limit_in_bytes

WINDOW_ROWS = 1024
READ_ROWS = 64
WINDOW_BYTES = 64 * 2**20  # This bounds the model inputs, which images and audio reach first.


def run_pipeline(
    pipe: Any,
    inputs: Iterable[Any],
    *,
    memory_limit: int | str | None = None,
    errors: Literal["raise", "yield"] = "raise",
    window: int = WINDOW_ROWS,
    **options: Any,
) -> Iterator[Any]:
    """Yields `pipe(row, **options)` for each row, in order, and runs the model in micro-batches that fit.

    Args:
        pipe: A transformers pipeline.
        inputs: The rows. They are read lazily, so the iterable may be endless.
        memory_limit: Bytes, or an amount such as "2GB", that the device may use, including the weights.
        errors: What to do with the `RowTooLarge` of a row that does not fit even alone: "raise" it after
            the rows before it, or "yield" it in the row's place.
        window: The most rows to read ahead.
        **options: The pipeline's own arguments, except `batch_size`.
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
    # Each of the call's inputs has a list of items. A long text or candidate labels make several.
    items: list[list[Item]]
    waiting: int
    outputs: dict[int, Any] = field(default_factory=dict)  # The key is the item's place in the window.
    result: Any = None


class _Stream:
    def __init__(self, pipe: Any, options: Mapping[str, Any], limit: int | None) -> None:
        self._pipe = pipe
        self._calls = Calls(pipe, options)
        generates = isinstance(pipe, transformers.TextGenerationPipeline)
        self._batches = BatchedGeneration(pipe) if generates else BatchedForward(pipe)
        self._batcher = AdaptiveBatcher(pipe.model, limit)
        self._is_limited = limit is not None
        self._is_chunked = isinstance(pipe, ChunkPipeline)
        # Features take eight times the memory as lists. Other results are smaller than the model's outputs.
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
                elif oom.classify(error) is None:  # The rows before a bad one still get their results.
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
        """Reads and preprocesses a window. It appends the inputs to `taken`, so that an error loses none."""
        rows: list[_Row] = []
        size = 0
        while size < WINDOW_BYTES:
            taken.extend(islice(inputs, min(READ_ROWS, window - len(rows))))
            if not (some := taken[len(rows) :]):
                break
            calls = [self._calls.begin(given) for given in some]
            prepared = iter(self._batches.preprocess(calls))
            for given, call in zip(some, calls, strict=True):
                items = [self._items(next(prepared), call) for _ in call.inputs]
                rows.append(_Row(given, call, items, waiting=sum(map(len, items))))
                size += sum(t.nbytes for each in items for item in each for t in tensors_in(item.content))
        return rows

    def _items(self, prepared: Any, call: Call) -> list[Item]:
        chunks = prepared if self._is_chunked else [prepared]
        return [self._batches.to_item(chunk, call.forward) for chunk in chunks]

    def _run(self, rows: list[_Row], first_index: int) -> None:
        placed = [(at, item) for at, row in enumerate(rows) for some in row.items for item in some]
        forward = partial(self._batches.forward, parameters=rows[0].call.forward)
        for place, output in self._batcher.run([item for _, item in placed], forward):
            if self._is_limited:  # A view would keep the micro-batch's outputs alive, and counted.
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
        for items in row.items:
            own = [next(outputs) for _ in items]
            if self._is_chunked:
                for output in own:
                    output.pop("is_last")
            model_output = own if self._is_chunked else own[0]
            results.append(self._pipe.postprocess(model_output, **row.call.postprocess))
        return self._calls.finish(row.given, results)

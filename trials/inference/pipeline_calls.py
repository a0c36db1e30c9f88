"""Splits `pipe(row)` in two, so that the forward step between the halves can run in a batch.

Each pipeline's `__call__` adds options and wraps results in its own way. So the call is made twice: first up
to where it would run the row, and later again with the result filled in.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    inputs: list[Any]  # There is one, unless the row is itself a list of inputs.
    preprocess: dict[str, Any]
    forward: dict[str, Any]
    postprocess: dict[str, Any]


class _CallCaptured(BaseException):
    """Stops the first call. It is no Exception, which a custom pipeline might catch."""


class Calls:
    def __init__(self, pipe: Any, options: Mapping[str, Any]) -> None:
        self._options = options
        self._results: list[Any] | None = None
        self._pipe = copy.copy(pipe)
        self._pipe.run_single = lambda row, *parameters: next(self._run([row], *parameters))
        self._pipe.get_iterator = lambda rows, _workers, _size, *parameters: self._run(rows, *parameters)

    def begin(self, row: Any) -> Call:
        try:
            self.finish(row, None)
        except _CallCaptured as captured:
            return captured.args[0]
        raise TypeError(f"{type(self._pipe).__name__} bypasses Pipeline.__call__, so it cannot be batched")

    def finish(self, row: Any, results: list[Any] | None) -> Any:
        """Returns what `pipe(row)` would, given the postprocessed result of each of the call's inputs."""
        self._results = results
        self._pipe.call_count = 0  # Otherwise it warns that the rows are not batched.
        return self._pipe(row, **self._options)

    def _run(self, inputs: Any, *parameters: dict[str, Any]) -> Iterator[Any]:
        if self._results is None:
            raise _CallCaptured(Call(list(inputs), *parameters))
        return iter(self._results)

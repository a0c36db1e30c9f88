"""Maps rows to results with a saved model of any built-in task."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from safetensors import SafetensorError

from trials.batching.memory.oom import classify
from trials.data.conversations.layouts import has_turns, layouts
from trials.data.conversations.messages import as_json
from trials.data.conversations.turns import TurnError, prompt
from trials.data.errors import CellError
from trials.errors import InputError
from trials.inference.batcher import AdaptiveBatcher
from trials.inference.errors import RowTooLarge
from trials.inference.pipelines import WINDOW_ROWS
from trials.inference.token_budget import limit_in_bytes
from trials.prediction.model_info import (
    InferenceOptions,
    as_input,
    data_settings,
    inference_options,
    is_from_a_sweep,
    loading_options,
)
from trials.spec import Settings
from trials.tasks import find_task
from trials.tasks.heads.base import Columns, Result
from trials.tasks.models.labels import labels_of
from trials.tasks.models.load_errors import first_line, needs_own_code
from trials.tasks.models.positions import max_tokens
from trials.tasks.models.pretrained import open_tokenizer
from trials.tasks.tokenization.special_tokens import AS_TEXT, counts_end_tokens
from trials.units import MB

USUAL_MAX_LENGTH = 512  # This applies where neither the tokenizer nor the model has a bound.
_NO_BOUND = 10**9


class Predictor:
    """Gives one dict for each row, in order, as in `Predictor(folder).predict([{"text": "..."}])`."""

    def __init__(
        self,
        folder: str | Path,
        given: InferenceOptions | None = None,
        memory_limit: int | str | None = None,
        use_cpu: bool = False,
    ) -> None:
        folder, limit = Path(folder), limit_in_bytes(memory_limit)
        options = inference_options(folder, given or InferenceOptions())
        model, tokenizer = _load(folder, options.task)
        self.options = replace(options, max_length=_max_length(model, tokenizer, options.max_length))
        settings = Settings({"data": data_settings(folder, self.options)})
        task = find_task(options.task)(settings, tokenizer, labels_of(model.config))
        self._head = task.head(task, on_device(model, limit, use_cpu), **options.generation)
        self._batcher = AdaptiveBatcher(model, limit)
        self._lock = threading.Lock()  # A server calls from many threads.

    @property
    def rows_by_micro_batch_size(self) -> Counter[int]:
        return Counter(self._batcher.rows_by_micro_batch_size)

    @property
    def oom_count(self) -> int:
        return self._batcher.oom_count + self._head.oom_count

    def predict(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[Result]:
        """Takes dicts by role. A row that does not fit even alone gets `{"error": "..."}`."""
        numbered = enumerate(rows, 1)
        while window := list(islice(numbered, WINDOW_ROWS)):
            with self._lock, torch.no_grad():
                results = self._predict_window(self._columns(window), len(window))
            yield from results

    def _predict_window(self, columns: Columns, count: int) -> list[Result]:
        items = self._head.items(columns)
        outputs = dict(self._batcher.run(items, self._head.run))
        return [self._combined([outputs[at] for at in range(row, len(items), count)]) for row in range(count)]

    def _combined(self, outputs: list[Any]) -> Result:
        for output in outputs:
            if isinstance(output, RowTooLarge):
                return {"error": f"this row {output.finding}"}
            if "error" in output:
                return dict(output)
        return self._head.combine(outputs)

    def _columns(self, window: list[tuple[int, Mapping[str, Any]]]) -> Columns:
        if has_turns(roles := self._head.roles):
            return {roles[0].name: [self._prompt(number, row) for number, row in window]}
        columns: Columns = {}
        for role in self._head.roles:
            if not (role.required or any(role.name in row for _, row in window)):
                continue
            column = columns[role.name] = []
            for number, row in window:
                if role.name not in row:
                    raise InputError(f"row {number} has no {role.name!r}, only {list(row)}. Add it")
                try:
                    column.append(as_input(role, row[role.name]))
                except CellError as error:
                    raise InputError(f"row {number}: {role.name!r} {error}") from None
        if self.options.prefix and (first := self._head.roles[0]).kind == "text":
            columns[first.name] = [self.options.prefix + text for text in columns[first.name]]
        return columns

    def _prompt(self, number: int, row: Mapping[str, Any]) -> str:
        if not any(layout[0].name in row for layout in layouts(self._head.roles)):
            raise InputError(f"row {number} has no {self._head.roles[0].name!r}, only {list(row)}. Add it")
        try:
            return as_json(prompt(row))
        except TurnError as error:
            raise InputError(f"row {number}: {error.role!r} {error}") from None


def _load(folder: Path, task: str) -> tuple[Any, Any]:
    options = loading_options(folder)
    try:
        model, report = find_task(task).from_pretrained(str(folder), output_loading_info=True, **options)
        tokenizer = open_tokenizer(folder, trust_remote_code=options["trust_remote_code"])
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = first_line(error)
        if not options["trust_remote_code"] and needs_own_code(str(folder)):
            cause = "it needs code of its own, which runs only for a winner that was trained with it"
        raise InputError(f"{folder}: it cannot be loaded as a {task} model: {cause}") from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{folder}: the model has no weights for {missing[0]}, so its {task} results would be "
            "random. Train it for that task first, or set --task to the one that it has"
        )
    tokenizer.init_kwargs.setdefault(AS_TEXT, counts_end_tokens(model) and not is_from_a_sweep(folder))
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    return model, tokenizer


def _max_length(model: Any, tokenizer: Any, chosen: int | None) -> int:
    positions = max_tokens(model.config, model) or _NO_BOUND
    if chosen and chosen > positions:
        raise InputError(f"--max-length: the model reads at most {positions} tokens. Lower it")
    bound = min(tokenizer.model_max_length, positions)
    return chosen or (bound if bound < _NO_BOUND else USUAL_MAX_LENGTH)


def on_device(model: Any, limit: int | None, use_cpu: bool = False) -> Any:
    """Without a limit, weights that do not fit the device stay on the host, as a merged model's may not."""
    weights = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
    if limit is not None and weights >= limit:
        raise InputError(
            f"--memory-limit: the model's weights alone take {weights / MB:,.1f} MB, "
            f"and the limit is {limit / MB:,.1f} MB. Raise it"
        )
    accelerator = None if use_cpu else torch.accelerator.current_accelerator(check_available=True)
    device = accelerator or torch.device("cpu")
    if limit is not None and device.type not in ("cpu", "cuda"):
        raise InputError(f"--memory-limit: it works on CUDA and on the CPU, not on {device.type}. Remove it")
    try:
        return model.train().to(device).eval()  # Kernels are chosen for the device at a change of mode.
    except RuntimeError as error:
        if classify(error) is None:
            raise
        problem = f"the model's {weights / MB:,.0f} MB of weights do not fit on {device}"
        if limit is not None or accelerator is None:
            raise InputError(f"{problem}. Free it, or use another") from error
    logging.getLogger(__name__).warning(f"{problem}, so it runs on the CPU, which is far slower")
    model = on_device(model, None, use_cpu=True)
    clear_device_cache()
    return model

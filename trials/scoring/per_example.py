"""Runs a saved model over the test split, as it would be served. Labels are matched by name."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

from trials.data.loading import open_split
from trials.errors import InputError
from trials.inference.batcher import AdaptiveBatcher, Item
from trials.inference.errors import RowTooLarge
from trials.inference.pipelines import WINDOW_ROWS
from trials.prediction.model_info import loading_options
from trials.prediction.predictor import Predictor, on_device
from trials.spec import BASE_MODEL, Settings, TrialSpec
from trials.tasks import find_task
from trials.tasks.base import Task
from trials.tasks.heads.base import Result, examples_of
from trials.tasks.metrics.base import REFERENCE
from trials.tasks.models.pretrained import load_base_model, load_saved, load_tokenizer, open_tokenizer


def per_example_stats(spec: TrialSpec) -> numpy.ndarray:
    """Returns the statistics of `spec.metric` for the model at `model.name`, with a row for each example."""
    assert spec.splits is not None
    rows, labels = open_split(spec.splits, "test"), spec.splits.labels
    task = find_task(spec.task)(spec.settings, None, labels)
    if (statistics := task.metrics[spec.metric].statistics) is None:
        return _losses(spec, rows, labels)
    return numpy.asarray(statistics(*task.decode_results(rows.to_dict(), _results(spec, rows))))


def _results(spec: TrialSpec, rows: Any) -> Iterator[Result]:
    predictor = Predictor(spec.settings["model.name"], None, spec.memory.limit_bytes, use_cpu=not spec.gpus)
    for number, result in enumerate(predictor.predict(rows), start=1):
        if "error" in result:
            raise InputError(f"held-out row {number}: {result['error']}")
        yield result


def _losses(spec: TrialSpec, rows: Any, labels: list[str]) -> numpy.ndarray:
    task_class, folder = find_task(spec.task), Path(spec.settings["model.name"])
    options, base = loading_options(folder), None
    if task_class.is_scored_against_base:
        tokenizer = open_tokenizer(folder, trust_remote_code=options["trust_remote_code"])
        base = _base_losses(spec, rows, labels, tokenizer.chat_template)
    task, model = load_saved(task_class, spec.settings, folder, **options)
    return task.against_base(_example_losses(task, model, spec, rows, labels), base)


def _base_losses(spec: TrialSpec, rows: Any, labels: list[str], template: Any) -> numpy.ndarray:
    """Rounds the weights as the trial did, or that rounding would pass for something that it has learned."""
    settings = Settings({**spec.settings, "model": spec.settings[BASE_MODEL]})
    task = find_task(spec.task)(settings, load_tokenizer(settings), labels)
    # Both must read the same text, and a champion may have been trained with another template.
    task.tokenizer.chat_template = template
    model = load_base_model(task, use_cpu=not spec.gpus)
    if settings.get("model.lora") and not getattr(model, "is_quantized", False):
        model.float()  # The merged model runs in float32.
    return _example_losses(task, model, spec, rows, labels)


def _example_losses(task: Task, model: Any, spec: TrialSpec, rows: Any, labels: list[str]) -> numpy.ndarray:
    model = on_device(model, None, use_cpu=not spec.gpus)
    run = partial(_micro_batch_losses, task, model, task.trainer_keywords(model)["data_collator"])
    batcher, losses = AdaptiveBatcher(model, spec.memory.limit_bytes), {}
    for start in range(0, len(rows), WINDOW_ROWS):
        examples = examples_of(task.encode_split(rows[start : start + WINDOW_ROWS], labels))
        items = [Item(example, _tokens(example)) for example in examples]
        for index, outcome in batcher.run(items, run):
            if isinstance(outcome, RowTooLarge):
                raise InputError(f"held-out row {start + index + 1} {outcome.finding}")
            losses[start + index] = outcome
    return numpy.array([losses[index] for index in range(len(rows))], float)


def _tokens(example: dict[str, Any]) -> int:
    if "input_ids" in example:
        return len(example["input_ids"])
    return sum(len(ids) for name, ids in example.items() if name.endswith("_ids"))


@torch.no_grad()
def _micro_batch_losses(task: Task, model: Any, collate: Any, examples: list[Any]) -> list[tuple[float, int]]:
    batch = {name: values.to(model.device) for name, values in collate(examples).items() if name != REFERENCE}
    return task.example_losses(model, batch)

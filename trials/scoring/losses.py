"""Each example's cross-entropy under a saved model, with its number of scored items."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig

from trials.errors import InputError
from trials.inference.batcher import AdaptiveBatcher, Item
from trials.inference.errors import RowTooLarge
from trials.prediction.model_info import trained_with_kernels
from trials.spec import TrialSpec
from trials.tasks import find_task
from trials.tasks.base import IGNORED_LABEL, REFERENCE
from trials.tasks.models.pretrained import load_tokenizer

WINDOW_ROWS = 1024
# A model gives no probability to a label that is newer than it is. An infinite loss would hide all the rest.
UNKNOWN_LABEL, UNKNOWN_LABEL_LOSS = -1, -math.log(1e-6)


def row_losses(spec: TrialSpec, rows: Any) -> numpy.ndarray:
    assert spec.splits is not None
    folder = spec.settings["model.name"]
    known = [name for _, name in sorted((AutoConfig.from_pretrained(folder).id2label or {}).items())]
    own_ids = [known.index(label) if label in known else UNKNOWN_LABEL for label in spec.splits.labels]
    task = find_task(spec.task)(spec.settings, load_tokenizer(spec.settings), known)
    model = task.load_model(folder, use_kernels=trained_with_kernels(Path(folder)))
    model.train().to("cuda" if spec.gpus and torch.cuda.is_available() else "cpu").eval()
    work = partial(_losses, model, task.trainer_parts(model)["data_collator"], spec.task)
    passes, evidence = AdaptiveBatcher(model, spec.memory.limit_bytes), numpy.empty((len(rows), 2))
    for start in range(0, len(rows), WINDOW_ROWS):
        encoded = task.encode(_renumbered(rows[start : start + WINDOW_ROWS], own_ids))
        encoded.pop(REFERENCE, None)
        examples = [dict(zip(encoded, each, strict=True)) for each in zip(*encoded.values(), strict=True)]
        for index, outcome in passes.run([Item(each, len(each["input_ids"])) for each in examples], work):
            if isinstance(outcome, RowTooLarge):
                raise InputError(f"held-out row {start + index + 1} {outcome.finding}")
            evidence[start + index] = outcome
    return evidence


def _renumbered(columns: dict[str, list[Any]], own_ids: list[int]) -> dict[str, list[Any]]:
    if "label" in columns:
        columns["label"] = [own_ids[label] for label in columns["label"]]
    if "tags" in columns:
        columns["tags"] = [[own_ids[tag] for tag in tags] for tags in columns["tags"]]
    return columns


@torch.no_grad()
def _losses(model: Any, collate: Any, task: str, examples: list[dict[str, Any]]) -> list[tuple[float, int]]:
    batch = {name: tensor.to(model.device) for name, tensor in collate(examples).items()}
    labels = batch["labels"] if task == "seq2seq" else batch.pop("labels")  # the decoder reads them
    logits = model(**batch).logits
    if task == "causal-lm":
        logits, labels = logits[:, :-1], labels[:, 1:]
    elif task == "text-classification":
        logits, labels = logits[:, None], labels[:, None]
    results = []
    for row_logits, row in zip(logits, labels, strict=True):
        is_unknown = row == UNKNOWN_LABEL
        total = cross_entropy(row_logits.float(), row.masked_fill(is_unknown, IGNORED_LABEL), reduction="sum")
        results.append(
            (float(total + is_unknown.sum() * UNKNOWN_LABEL_LOSS), int((row != IGNORED_LABEL).sum()))
        )
    return results

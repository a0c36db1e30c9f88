"""Runs a saved model over the test split, as it would be served. Labels are matched by name."""

from collections.abc import Iterator
from typing import Any

import numpy
import torch

from trials.data.loading import open_split
from trials.errors import InputError
from trials.prediction.predictor import Predictor
from trials.scoring.aggregate import LOSSES
from trials.scoring.losses import row_losses
from trials.scoring.private_sacrebleu import sentence_statistics
from trials.spec import TrialSpec
from trials.tasks.dual_encoder import text_key
from trials.tasks.entities import entity_counts
from trials.tasks.retrieval import MarginSoftmax, search


def per_example_stats(spec: TrialSpec) -> numpy.ndarray:
    assert spec.splits is not None
    rows, labels = open_split(spec.splits, "test"), spec.splits.labels
    if spec.task == "dual-encoder":
        return _retrieval(spec, rows)
    if spec.task == "text-regression":
        pairs = numpy.array([(row["label"], result["score"]) for row, result in _predictions(spec, rows)])
        errors = (pairs[:, 0] - pairs[:, 1]) ** 2
        return numpy.column_stack([errors, numpy.ones(len(pairs))]) if spec.metric == "loss" else pairs
    if spec.metric in LOSSES:
        return row_losses(spec, rows)
    answered = _predictions(spec, rows)
    if spec.task == "text-classification":
        ids = {label: index for index, label in enumerate(labels)}
        return numpy.array([(row["label"], ids.setdefault(got["label"], len(ids))) for row, got in answered])
    if spec.task == "token-classification":
        return numpy.array(
            [entity_counts([labels[tag] for tag in row["tags"]], got["tags"]) for row, got in answered]
        )
    generated = [got["generated_text"] for _, got in answered]
    return numpy.array(sentence_statistics(spec.metric, generated, list(rows["target"])))


def _predictions(spec: TrialSpec, rows: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    predictor = Predictor(spec.settings["model.name"], memory_limit=spec.memory.limit_bytes)
    for number, (row, result) in enumerate(zip(rows, predictor.predict(rows), strict=True), start=1):
        if "error" in result:
            raise InputError(f"held-out row {number}: {result['error']}")
        yield row, result


def _retrieval(spec: TrialSpec, rows: Any) -> numpy.ndarray:
    vectors, keys = [], []
    for row, result in _predictions(spec, rows):
        vectors.append(torch.tensor([result["embedding"], result["pair_embedding"]]))
        keys.append([text_key(row["text"]), text_key(row["text_pair"])])
    softmax = MarginSoftmax(spec.settings["training.margin"], spec.settings["training.similarity_scale"])
    texts, pairs = torch.stack(vectors).unbind(dim=1)
    ranks, losses = search(softmax, texts, pairs, keys)
    if spec.metric == "loss":
        return numpy.column_stack([losses.mean(dim=0).numpy(), numpy.ones(len(rows))])
    return ranks.T.numpy()

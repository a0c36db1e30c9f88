"""Scores generated answers against references, without the thoughts of a reasoning model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from trials.tasks.metrics.base import Metric


def on_answers(metric: Metric) -> Metric:
    def statistics(references: Iterable[str], generated: Iterable[str]) -> Any:
        assert metric.statistics is not None
        return metric.statistics(list(map(_answer, references)), list(map(_answer, generated)))

    return replace(metric, statistics=statistics)


def _answer(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


EXACT_MATCH = Metric("maximize", lambda *texts: [one == other for one, other in zip(*texts, strict=True)])

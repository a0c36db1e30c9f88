"""Every private name of sacreBLEU that is used. Its own significance tests work on these statistics."""

from collections.abc import Sequence
from functools import cache
from typing import Any


def sentence_statistics(metric: str, generated: Sequence[str], references: Sequence[str]) -> list[list[int]]:
    return _metric(metric)._extract_corpus_statistics(generated, [references])


def score_of_totals(metric: str, totals: list[int]) -> float:
    return _metric(metric)._compute_score_from_stats(totals).score


@cache
def _metric(name: str) -> Any:
    from sacrebleu.metrics import BLEU, CHRF

    return BLEU(force=True) if name == "bleu" else CHRF()

"""Holds every private name of sacreBLEU that is used. Its significance tests work on these statistics too."""

from functools import cache
from typing import Any

from trials.tasks.metrics.base import Metric


def _corpus_metric(class_name: str, **options: Any) -> Metric:
    @cache
    def scorer() -> Any:
        import sacrebleu

        return getattr(sacrebleu, class_name)(**options)

    return Metric(
        "maximize",
        lambda references, generated: scorer()._extract_corpus_statistics(generated, [references]),
        lambda statistics: scorer()._compute_score_from_stats(statistics.sum(axis=0).tolist()).score,
    )


BLEU = _corpus_metric("BLEU", force=True)  # `force` only silences advice on tokenised text.
CHRF = _corpus_metric("CHRF")

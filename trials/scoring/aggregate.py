"""Turns evidence, an array with a row for each example, into a task's metric. It needs no torch."""

import numpy

from trials.scoring.private_sacrebleu import score_of_totals
from trials.tasks.entities import scores_of_counts
from trials.tasks.text_regression import correlations

LOSSES = ("loss", "perplexity")


def aggregate_metric(task: str, metric: str, evidence: numpy.ndarray) -> float:
    if metric in LOSSES:
        total, items = evidence.sum(axis=0)
        with numpy.errstate(over="ignore"):
            mean = total / max(items, 1)
            return float(numpy.exp(mean) if metric == "perplexity" else mean)
    match task:
        case "text-classification":
            truth, predicted = evidence.T
            return float((truth == predicted).mean()) if metric == "accuracy" else _macro_f1(truth, predicted)
        case "text-regression":
            return correlations(*evidence.T)[metric]
        case "token-classification":
            return scores_of_counts(*evidence.sum(axis=0).tolist())[metric]
        case "seq2seq":
            return score_of_totals(metric, evidence.sum(axis=0).tolist())
        case _:  # the dual encoder's ranks
            return float((evidence <= int(metric.partition("@")[2] or 1)).mean())


def _macro_f1(truth: numpy.ndarray, predicted: numpy.ndarray) -> float:
    """Over the true classes alone, unlike scikit-learn's, so that two models share one denominator."""
    mentions = numpy.bincount(numpy.concatenate([truth, predicted]))
    hits = numpy.bincount(truth[truth == predicted], minlength=len(mentions))
    is_true = numpy.bincount(truth, minlength=len(mentions)) > 0
    return float((2 * hits[is_true] / mentions[is_true]).mean())

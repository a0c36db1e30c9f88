"""Each metric against values worked out by hand, or against a library's."""

import math
from functools import partial

import numpy
import pytest
import sacrebleu
import torch
from sklearn.metrics import accuracy_score, f1_score

from tests.trials.tasks.support import score_all
from trials.batching.memory.cpu_tracker import LiveTensors
from trials.tasks.metrics import retrieval
from trials.tasks.metrics.entities import entities
from trials.tasks.metrics.retrieval import MarginSoftmax, search

entity_scores = partial(score_all, "token-classification")
correlations = partial(score_all, "text-regression")
text_scores = partial(score_all, "seq2seq")
SOFTMAX = MarginSoftmax(margin=0.2, scale=5)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-PER I-PER O B-LOC", {("PER", 0, 1), ("LOC", 3, 3)}),
        ("B-PER B-PER I-PER", {("PER", 0, 0), ("PER", 1, 2)}),
        ("I-PER I-PER B-PER O I-PER", {("PER", 0, 1), ("PER", 2, 2), ("PER", 4, 4)}),
        ("B-PER I-LOC I-LOC", {("PER", 0, 0), ("LOC", 1, 2)}),
        ("B-A I-A E-A I-A S-A S-A", {("A", 0, 2), ("A", 3, 3), ("A", 4, 4), ("A", 5, 5)}),
        ("B_A L_A U_A", {("A", 0, 1), ("A", 2, 2)}),
        ("B-creative-work I-creative-work", {("creative-work", 0, 1)}),
        ("B I O B", {("", 0, 1), ("", 3, 3)}),
        ("INTJ INTJ SYM", {("INTJ", 0, 0), ("INTJ", 1, 1), ("SYM", 2, 2)}),
        ("O O", set()),
    ],
)
def test_entities_in_each_tagging_scheme(tags, expected):
    assert entities(tags.split()) == expected


def test_an_entity_counts_only_with_its_kind_and_both_ends():
    true = ["B-PER I-PER O B-LOC", "I-LOC O B-ORG"]
    predicted = ["B-PER O O B-LOC", "B-PER O O"]
    scores = entity_scores([each.split() for each in true], [each.split() for each in predicted])
    assert scores == pytest.approx({"precision": 1 / 3, "recall": 1 / 4, "f1": 2 / 7, "accuracy": 4 / 7})


def test_no_entities_at_all_score_zero():
    assert entity_scores([["O"], []], [["O"], []]) == {"f1": 0, "precision": 0, "recall": 0, "accuracy": 1}


@pytest.mark.parametrize("seed", range(5))
def test_accuracy_and_macro_f1_are_those_of_scikit_learn(seed):
    """Some classes are only true, some only predicted, and some neither."""
    answers, predictions = numpy.random.default_rng(seed).integers(20, size=(2, 30))
    assert score_all("text-classification", answers, predictions) == {
        "accuracy": accuracy_score(answers, predictions),
        "macro_f1": f1_score(answers, predictions, average="macro", zero_division=0),
    }


def test_bleu_and_chrf_are_those_of_sacrebleus_public_functions():
    references, generated = ["a b c d e f.", "Größe", "x y z w"], ["a b c d x.", "", "x y z w v"]
    assert text_scores(references, generated) == {
        "bleu": sacrebleu.corpus_bleu(generated, [references]).score,
        "chrf": sacrebleu.corpus_chrf(generated, [references]).score,
    }


def test_correlations_with_a_tie():
    scores = correlations([1, 2, 3, 4], [0, 2, 2, 8])
    assert scores == pytest.approx({"pearson": 12 / math.sqrt(5 * 36), "spearman": 4.5 / math.sqrt(5 * 4.5)})


@pytest.mark.parametrize(("truth", "predicted"), [([1, 2, 3], [0.1] * 3), ([2, 2], [1, 3]), ([1], [2])])
def test_a_constant_has_no_correlation(truth, predicted):
    assert correlations(truth, predicted) == {"pearson": 0, "spearman": 0}


def test_bleu_is_over_the_corpus_with_a_brevity_penalty():
    bleu = text_scores(["a b c d e f", "g h"], ["a b c d x", "g h"])["bleu"]
    assert bleu == pytest.approx(100 * math.exp(1 - 8 / 7) * (6 / 7 * 4 / 5 * 2 / 3 * 1 / 2) ** 0.25)


def test_chrf_weighs_recall_twice():
    recall = sum((7 - order) / (9 - order) for order in range(1, 7)) / 6
    assert text_scores(["abcdefgh"], ["abcdef"])["chrf"] == pytest.approx(100 * 5 * recall / (4 + recall))
    assert text_scores(["a b", ""], ["", ""]) == {"bleu": 0, "chrf": 0}


def on_circle(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def distinct(count):
    return torch.arange(count)[:, None].repeat(1, 2)


def test_the_margin_loss_runs_both_ways():
    texts, pairs = torch.eye(2), torch.tensor([[1, 0], [0.6, 0.8]])
    leads = [1 - 0.6, 0.8 - 0, 1 - 0, 0.8 - 0.6]  # of each match over its one rival
    expected = sum(math.log1p(math.exp(-5 * (lead - 0.2))) for lead in leads) / 4
    assert float(SOFTMAX(texts, pairs, distinct(2))) == pytest.approx(expected)
    assert search(SOFTMAX, texts, pairs, distinct(2))[1].mean().item() == pytest.approx(expected)


@pytest.mark.parametrize("at_once", [1, 6, 9])
def test_ranks_in_both_directions_whatever_the_block(monkeypatch, at_once):
    texts, pairs = on_circle(0, 50, 100), on_circle(10, 170, 70)
    monkeypatch.setattr(retrieval, "SIMILARITIES_AT_ONCE", at_once)
    ranks, losses = search(SOFTMAX, texts, pairs, distinct(3))
    assert ranks.tolist() == [[1, 3, 1], [1, 2, 2]]
    assert float(losses.mean()) == pytest.approx(float(SOFTMAX(texts, pairs, distinct(3))))


def test_a_tie_is_lost_unless_the_pairs_share_a_text():
    same = on_circle(30, 30, 30)
    assert search(SOFTMAX, same, same, distinct(3))[0].tolist() == [[3, 3, 3]] * 2
    assert search(SOFTMAX, same, same, [[0, 5], [1, 5], [2, 6]])[0].tolist() == [[2, 2, 3]] * 2
    assert float(SOFTMAX(same, same, torch.tensor([[0, 4], [0, 5], [0, 6]]))) == 0


def test_the_search_never_holds_all_similarities(monkeypatch):
    monkeypatch.setattr(retrieval, "SIMILARITIES_AT_ONCE", 50_000)
    embeddings = on_circle(*range(2000))
    with LiveTensors() as tensors:
        search(SOFTMAX, embeddings, embeddings, distinct(2000))
    assert tensors.peak < 2000 * 2000 * 4 / 10

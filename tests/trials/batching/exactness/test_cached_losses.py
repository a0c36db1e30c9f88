"""The cached losses of sentence-transformers keep every negative, in mini-batches that fit."""

import pytest
import transformers

from tests.trials.batching.real_trainers import TEXT, text, tokenizer
from tests.trials.batching.support import OomInjector, arguments, logged, over, weight_gap
from trials.batching import AutoBatchMixin, CannotSplit


@pytest.fixture(scope="module")
def make_trainer(tmp_path_factory):
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    folder = tmp_path_factory.mktemp("model")
    transformers.set_seed(0)
    config = transformers.BertConfig(**TEXT, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    rows = Dataset.from_list([{"anchor": text(2, 9), "positive": text(2, 9)} for _ in range(12)])

    def make_trainer(kind, **options):
        model = library.SentenceTransformer(str(folder), device="cpu")
        sizes = {"mini_batch_size": 2, "mini_batch_num_tokens": 1000} if kind == "tokens" else {}
        cached = losses.CachedMultipleNegativesRankingLoss(model, **sizes)
        loss = {
            "wrapped": losses.MatryoshkaLoss(model, cached, [16, 8]),
            "all cached": {"a": cached, "b": losses.CachedMultipleNegativesRankingLoss(model, scale=5)},
            "one cached": {"a": cached, "b": losses.MultipleNegativesRankingLoss(model)},
        }.get(kind, cached)
        data = dict.fromkeys(loss, rows) if isinstance(loss, dict) else rows
        bases = (AutoBatchMixin,) * bool(options) + (library.SentenceTransformerTrainer,)
        args = arguments(folder, library.SentenceTransformerTrainingArguments, max_steps=2, max_grad_norm=0)
        return type("Embedding", bases, {})(model, args, data, data, loss, **options)

    return make_trainer


def limit_rows(trainer, most):
    """The loss runs its first pass without gradients, and evaluation's passes too."""
    trainer.model.get_input_embeddings = trainer.model[0].auto_model.get_input_embeddings
    return [OomInjector(trainer, over(most), phase) for phase in ("forward", "evaluation")]


@pytest.mark.parametrize(("kind", "most"), [("plain", 1), ("wrapped", 5), ("tokens", 5), ("all cached", 5)])
def test_it_trains_and_evaluates_as_stock_does(make_trainer, kind, most):
    stock, ours = make_trainer(kind), make_trainer(kind, splitting="exact")
    _, in_evaluation = limit_rows(ours, most)
    stock.train()
    ours.train()
    assert min(logged(stock, "grad_norm")) > 0.01
    assert weight_gap(stock, ours) < 1e-5
    assert (ours.settled_batch_size, ours.exactness) == (most, "exact" if most > 1 else "unverified")
    raised, expected = in_evaluation.raised, stock.evaluate()
    losses = {name: value for name, value in ours.evaluate().items() if name.endswith("loss")}
    assert losses == pytest.approx({name: expected[name] for name in losses}, rel=1e-5)
    assert losses and in_evaluation.raised > raised


@pytest.mark.parametrize(("kind", "splitting"), [("one cached", "exact"), ("plain", "never")])
def test_it_is_unsplittable_beside_a_plain_loss_or_if_splitting_is_off(make_trainer, kind, splitting):
    trainer = make_trainer(kind, splitting=splitting)
    limit_rows(trainer, 5)
    with pytest.raises(CannotSplit, match="changes by"):
        trainer.train()

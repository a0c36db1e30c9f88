"""Chunks give the loss and the gradient of whole logits, whatever a head does to them."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tests.trials.tasks.support import make_spec, make_trainer, save_as, save_model, scores
from trials.tasks.metrics import chunked_head

GROUPED = {"num_key_value_heads": 2, "initializer_range": 0.5}
ADAPTED_HEAD = "model.lora={rank: 2, target_modules: [q_proj, lm_head]}"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_head, "CPU_LOGITS", 1)
    monkeypatch.setattr(chunked_head, "MIN_TOKENS", 5)


def first_batch(trainer):
    return trainer.data_collator([trainer.train_dataset[row] for row in range(8)])


def gradient(model, loss):
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained, materialize_grads=True)])


@pytest.mark.parametrize(
    ("architecture", "config", "overrides"),
    [
        ("Gemma2ForCausalLM", GROUPED | {"head_dim": 8, "final_logit_softcapping": 1.5}, []),
        ("CohereForCausalLM", GROUPED | {"logit_scale": 0.25}, []),
        ("GraniteForCausalLM", GROUPED | {"logits_scaling": 4.0}, []),
        ("RobertaForCausalLM", {"is_decoder": True, "initializer_range": 0.5}, []),
        ("OPTForCausalLM", {"ffn_dim": 32, "word_embed_proj_dim": 8, "init_std": 0.5}, []),
        ("LlamaForCausalLM", GROUPED, [ADAPTED_HEAD]),
    ],
)
def test_any_head_gives_the_models_own_loss_and_gradient(tmp_path, architecture, config, overrides):
    base = save_as(architecture, tmp_path / "base", **config)
    trainer = make_trainer(make_spec(tmp_path / "trial", "causal-lm", base, *overrides))
    model, batch = trainer.model.eval(), first_batch(trainer)
    own, chunked = model(**batch).loss, trainer.compute_loss(model, batch)
    assert trainer.chunked_head.is_chunked
    torch.testing.assert_close(chunked, own)
    torch.testing.assert_close(gradient(model, chunked), gradient(model, own))


class LogitRows(TorchDispatchMode):
    """Notes the tokens of each product that is as wide as the vocabulary."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.seen = vocabulary, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten.mm.default and result.shape[1] == self.vocabulary:
            self.seen.append(len(result))
        return result


def test_only_labelled_tokens_reach_the_head_and_a_chunk_at_a_time(tmp_path):
    base = save_model("llama", tmp_path / "base", vocab_size=101)
    trainer = make_trainer(make_spec(tmp_path / "trial", "causal-lm", base))
    batch = first_batch(trainer)
    labelled = int((batch["labels"] != -100).sum())
    with LogitRows(101) as training:
        trainer.compute_loss(trainer.model, batch).backward()
    with LogitRows(101) as evaluation:
        trainer.prediction_step(trainer.model, batch, False)
    assert max(training.seen) == max(evaluation.seen) == 5
    assert sum(evaluation.seen) == labelled + 1 < batch["attention_mask"].sum()


def test_the_metrics_are_those_of_the_whole_set(spec_for):
    trainer = make_trainer(spec_for("causal-lm", "training.learning_rate=1"))
    trainer.train()
    found = scores(trainer, "causal-lm")
    batch = trainer.data_collator(list(trainer.eval_dataset))
    labels = batch.pop("labels")[:, 1:]
    logits, labels = trainer.model(**batch).logits[:, :-1][labels != -100], labels[labels != -100]
    assert found["loss"] == pytest.approx(functional.cross_entropy(logits, labels).item())
    assert 0 < found["token_accuracy"] == pytest.approx((logits.argmax(-1) == labels).float().mean().item())


@pytest.mark.parametrize("change", ["logits", "loss"])
def test_a_model_that_chunks_would_change_keeps_whole_logits(tmp_path, monkeypatch, change):
    from transformers import LlamaForCausalLM

    from trials.training.setup.components import built_in_components
    from trials.training.setup.trainer import build_trainer

    stock = LlamaForCausalLM.forward

    def forward(self, input_ids, attention_mask=None, labels=None, **options):
        outputs = stock(self, input_ids, attention_mask)
        if change == "logits":
            outputs["logits"] = outputs.logits.cumsum(1)
        if labels is not None:
            loss = functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:])
            return type(outputs)(loss + (change == "loss") * outputs.logits.square().mean(), outputs.logits)
        return outputs

    monkeypatch.setattr(LlamaForCausalLM, "forward", forward)
    spec = make_spec(tmp_path / "trial", "causal-lm", save_model("llama", tmp_path / "base"))
    components = built_in_components(spec, for_test=False)
    trainer = build_trainer(spec, components)
    batch = first_batch(trainer)
    torch.testing.assert_close(trainer.compute_loss(trainer.model, batch), trainer.model(**batch).loss)
    assert "logits of whole micro-batches are held" in components.notices[0]

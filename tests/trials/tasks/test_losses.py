"""A task's loss is the one that its name says, on any architecture and under any label smoothing."""

import math

import pytest
import torch
from torch.nn import functional

from tests.trials.tasks.support import EOS, VOCABULARY, make_spec, make_trainer, save_as, scores
from trials.training import jobs

SMOOTHING = "training.label_smoothing_factor=0.3"


def first_batch(trainer):
    return trainer.data_collator([trainer.train_dataset[row] for row in range(8)])


@pytest.mark.parametrize("smoothing", [0, 0.3])
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("BartForConditionalGeneration", {"init_std": 0.5}),
        ("TrOCRForCausalLM", {"init_std": 0.5}),
        ("BertLMHeadModel", {"is_decoder": True, "initializer_range": 0.5}),
    ],
)
def test_a_language_model_learns_the_next_token(tmp_path, architecture, config, smoothing):
    base = save_as(architecture, tmp_path / "base", **config)
    spec = make_spec(tmp_path / "trial", "causal-lm", base, f"training.label_smoothing_factor={smoothing}")
    trainer = make_trainer(spec)
    model, batch = trainer.model.eval(), first_batch(trainer)
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    expected = functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], label_smoothing=smoothing)
    torch.testing.assert_close(trainer.compute_loss(model, batch), expected)
    metrics = scores(trainer, "causal-lm")
    assert metrics["loss"] == pytest.approx(math.log(metrics["perplexity"]))


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("BertLMHeadModel", {}), ("XLNetLMHeadModel", {}), ("XLMWithLMHeadModel", {"is_decoder": True})],
)
def test_a_model_that_sees_later_tokens_is_refused(tmp_path, architecture, config):
    spec = make_spec(tmp_path / "trial", "causal-lm", save_as(architecture, tmp_path / "base", **config))
    ended = jobs.train(spec, lambda record: None)
    assert ended.outcome == "failed" and "model attends to later tokens" in ended.reason


def test_a_routers_loss_trains_but_is_not_scored(tmp_path):
    experts = {"num_key_value_heads": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    base = save_as("MixtralForCausalLM", tmp_path / "base", **experts)
    trainer = make_trainer(make_spec(tmp_path / "trial", "causal-lm", base))
    batch = first_batch(trainer)
    torch.testing.assert_close(trainer.compute_loss(trainer.model, batch), trainer.model(**batch).loss)
    assert scores(trainer, "causal-lm")["loss"] == pytest.approx(math.log(len(VOCABULARY)), abs=0.1)


@pytest.mark.parametrize("task", ["text-classification", "token-classification", "causal-lm", "seq2seq"])
def test_label_smoothing_changes_the_training_loss_and_not_the_objective(spec_for, task):
    plain, smoothed = make_trainer(spec_for(task)), make_trainer(spec_for(task, SMOOTHING))
    assert scores(smoothed, task) == pytest.approx(scores(plain, task))
    one, other = (each.compute_loss(each.model, first_batch(each)).item() for each in (plain, smoothed))
    assert one != pytest.approx(other, rel=1e-5)


@pytest.mark.parametrize("smoothing", [0, 0.3])
@pytest.mark.parametrize("architecture", ["M2M100ForConditionalGeneration", "FSMTForConditionalGeneration"])
def test_a_decoder_reads_the_target_so_far(tmp_path, architecture, smoothing):
    config = {"decoder_start_token_id": EOS, "init_std": 0.5}
    if architecture.startswith("FSMT"):
        config |= {"src_vocab_size": len(VOCABULARY), "tgt_vocab_size": len(VOCABULARY)}
    base = save_as(architecture, tmp_path / "base", **config)
    spec = make_spec(tmp_path / "trial", "seq2seq", base, f"training.label_smoothing_factor={smoothing}")
    trainer = make_trainer(spec)
    model, batch = trainer.model.eval(), first_batch(trainer)
    so_far = functional.pad(batch["labels"][:, :-1], (1, 0), value=EOS).clamp(min=0)
    logits = model(batch["input_ids"], batch["attention_mask"], so_far, use_cache=False).logits
    expected = functional.cross_entropy(logits.mT, batch["labels"], label_smoothing=smoothing)
    torch.testing.assert_close(trainer.compute_loss(model, batch), expected)

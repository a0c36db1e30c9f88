import pytest
import torch
import transformers

from orchestrator.preflight.checks import check_model
from tests.trials.tasks.support import (
    LORA,
    PAD,
    make_spec,
    make_trainer,
    run,
    save_as,
    saved_and_scored,
    weights,
)
from trials.errors import SettingError
from trials.tasks.models.lora import merged_copy
from trials.training import jobs


def trained_names(trainer):
    return [name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad]


@pytest.mark.parametrize(
    ("task", "kind", "head"),
    [
        ("text-classification", "bert", "classifier"),
        ("text-classification", "t5", "classification_head"),
        ("text-regression", "gpt2", "score"),
        ("token-classification", "bert", "classifier"),
    ],
)
def test_a_new_head_is_trained_whole_and_the_rest_through_adapters(spec_for, task, kind, head):
    names = trained_names(make_trainer(spec_for(task, "model.lora={}", kind=kind)))
    assert {(head in name, "lora_" in name) for name in names} == {(True, False), (False, True)}


@pytest.mark.parametrize(
    ("chosen", "layers"),
    [([], {"c_attn", "c_proj", "c_fc"}), (["model.lora.target_modules=[c_attn]"], {"c_attn"})],
)
def test_rank_alpha_and_layers_are_as_set(spec_for, chosen, layers):
    trainer = make_trainer(spec_for("causal-lm", "model.lora={rank: 3, alpha: 12}", *chosen))
    assert {name.split(".")[-4] for name in trained_names(trainer)} == layers
    layer = trainer.model.transformer.h[0].attn.c_attn
    assert (layer.lora_A.default.weight.shape[0], layer.scaling["default"]) == (3, 4)


def test_unknown_layers_are_refused_with_the_known_ones(spec_for):
    ended = jobs.train(spec_for("causal-lm", "model.lora.target_modules=[q_proj]"), lambda record: None)
    assert ended.outcome == "failed"
    assert ended.reason.startswith("model.lora.target_modules: ['q_proj']") and "c_attn" in ended.reason


def test_merging_leaves_the_training_model_alone_under_mixed_precision_and_checkpointing(spec_for):
    options = ["training.bf16=true", "training.gradient_checkpointing=true", "training.max_steps=2"]
    trainer = make_trainer(spec_for("dual-encoder", "model.lora={}", *options))
    untrained = weights(merged_copy(trainer.model))
    trainer.train()
    before = weights(trainer.model)
    merged = merged_copy(trainer.model)
    assert type(merged) is transformers.BertModel
    assert not weights(merged).equal(untrained)
    assert weights(trainer.model).equal(before)


def test_a_dual_encoder_takes_only_the_encoder_of_t5(spec_for):
    spec = spec_for("dual-encoder", "model.lora={}", "training.max_steps=1", kind="t5")
    assert jobs.train(spec, lambda record: None).outcome == "completed"
    assert jobs.test(spec, lambda record: None).outcome == "completed"
    assert transformers.AutoConfig.from_pretrained(spec.model_dir).architectures == ["T5EncoderModel"]


def assert_saved_as_scored(spec):
    scored, saved = saved_and_scored(spec)
    ids = torch.tensor([[3, 5, 6, 7, 8, 1]])
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if spec.task == "seq2seq" else {})
    with torch.no_grad():
        torch.testing.assert_close(saved(**inputs).logits, scored(**inputs).logits, atol=1e-5, rtol=1e-4)
        with scored.disable_adapter():
            assert (saved(**inputs).logits - scored(**inputs).logits).abs().max() > 1e-3
    return scored, saved


@pytest.mark.parametrize(
    ("task", "architecture", "targets", "config"),
    [
        ("causal-lm", "LlamaForCausalLM", "[q_proj, lm_head]", {"tie_word_embeddings": True}),
        ("causal-lm", "LlamaForCausalLM", "[embed_tokens, lm_head]", {"tie_word_embeddings": True}),
        ("causal-lm", "GPT2LMHeadModel", "[wte]", {}),
        (
            "causal-lm",
            "BertModel",
            "[query]",
            {"is_decoder": True},
        ),  # Its new head is tied, and trained whole.
        ("seq2seq", "T5ForConditionalGeneration", "[lm_head]", {"decoder_start_token_id": PAD}),
        ("seq2seq", "T5ForConditionalGeneration", "[embed_tokens]", {"decoder_start_token_id": PAD}),
        ("seq2seq", "BartForConditionalGeneration", "[embed_tokens, lm_head]", {}),
    ],
)
def test_the_saved_model_is_the_scored_one_where_weights_are_tied(
    tmp_path, task, architecture, targets, config
):
    base = save_as(architecture, tmp_path / "base", **config)
    options = (f"model.lora.target_modules={targets}", "training.max_steps=2", "training.learning_rate=1")
    assert_saved_as_scored(make_spec(tmp_path / "trial", task, base, *options))


def test_weights_stay_tied_if_no_adapter_is_on_them(spec_for):
    _, saved = assert_saved_as_scored(
        spec_for("causal-lm", LORA, "training.max_steps=2", "training.learning_rate=1")
    )
    assert saved.config.tie_word_embeddings and saved.lm_head.weight is saved.transformer.wte.weight


@pytest.mark.parametrize(
    ("task", "architecture", "overrides", "new"),
    [
        ("text-classification", "BertForMaskedLM", [], "bert.pooler.dense.weight"),
        ("text-classification", "DebertaV2Model", [], "pooler.dense.weight"),
        ("text-regression", "ModernBertModel", [], "head.norm.weight"),
        ("causal-lm", "LlamaModel", [], "lm_head.weight"),
        ("causal-lm", "GPT2LMHeadModel", ["model.config.n_layer=2"], "transformer.h.1.ln_2.weight"),
    ],
)
def test_every_new_weight_trains(tmp_path, task, architecture, overrides, new):
    base = save_as(architecture, tmp_path / "base")
    spec = make_spec(tmp_path / "trial", task, base, LORA, "training.max_steps=1", *overrides)
    trainer = make_trainer(spec)
    before = merged_copy(trainer.model).state_dict()
    trainer.train()
    after = merged_copy(trainer.model).state_dict()
    assert f"base_model.model.{new}" in [
        name.replace(".modules_to_save.default", "") for name in trained_names(trainer)
    ]
    assert not after[new].equal(before[new])


@pytest.mark.parametrize(
    ("task", "architecture", "targets"),
    [
        ("causal-lm", "LlamaForCausalLM", "[q_proj, v_proj]"),
        ("causal-lm", "GPT2LMHeadModel", "all-linear"),
        ("text-classification", "BertForMaskedLM", "all-linear"),
        ("text-classification", "BertForSequenceClassification", "all-linear"),
    ],
)
def test_a_four_bit_checkpoint_trains_adapters_and_is_saved_as_scored(tmp_path, task, architecture, targets):
    base = save_as(architecture, tmp_path / "base", hidden_size=64)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    getattr(transformers, architecture).from_pretrained(base, quantization_config=four_bits).save_pretrained(
        base
    )
    with pytest.raises(SettingError, match=r"is quantized, so only adapters can train\. Set model\.lora"):
        check_model(task, make_spec(tmp_path / "whole", task, base).settings)

    options = (f"model.lora.target_modules={targets}", "training.max_steps=2", "training.learning_rate=1")
    spec = make_spec(tmp_path / "trial", task, base, *options, "training.eval_on_start=true")
    scored, saved = assert_saved_as_scored(spec)
    assert scored.is_quantized and not hasattr(saved.config, "quantization_config")
    run(jobs.train, spec)
    run(jobs.test, spec)


def test_saving_leaves_an_eight_bit_model_fit_to_train_on(tmp_path):
    base, eight_bits = (
        save_as("LlamaForCausalLM", tmp_path / "base"),
        transformers.BitsAndBytesConfig(load_in_8bit=True),
    )
    transformers.LlamaForCausalLM.from_pretrained(base, quantization_config=eight_bits).save_pretrained(base)
    scored, saved = saved_and_scored(
        make_spec(tmp_path / "trial", "causal-lm", base, LORA, "training.max_steps=1")
    )
    ids = torch.tensor([[3, 5, 6]])
    torch.testing.assert_close(saved(ids).logits, scored(input_ids=ids).logits, atol=1e-2, rtol=0)

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from orchestrator.preflight.checks import check_model
from tests.trials.tasks.support import (
    LORA,
    PAD,
    make_spec,
    make_tokenizer,
    make_trainer,
    run,
    save_as,
    saved_and_scored,
    weights,
)
from trials import records
from trials.errors import InputError, SettingError
from trials.prediction.serving import Served
from trials.tasks import find_task
from trials.tasks.models.lora import merge
from trials.training import jobs, trial_trainer
from trials.training.callbacks.best_model import save_best
from trials.training.merging import merge_saved
from trials.training.setup.components import built_in_components

FOUR_BITS = "model.quantization=4bit"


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


def merged_copy(model):
    return merge(copy.deepcopy(model))


def test_saving_leaves_the_training_model_alone_under_mixed_precision_and_checkpointing(spec_for):
    options = ["training.bf16=true", "training.gradient_checkpointing=true", "training.max_steps=2"]
    spec = spec_for("dual-encoder", "model.lora={}", *options)
    trainer = make_trainer(spec)
    untrained = weights(merged_copy(trainer.model))
    trainer.train()
    before = weights(trainer.model)
    save_best(trainer, spec, 0.0)
    merge_saved(spec)
    merged = transformers.AutoModel.from_pretrained(spec.model_dir)
    assert type(merged) is transformers.BertModel
    assert not weights(merged).equal(untrained)
    assert weights(trainer.model).equal(before)


def test_a_dual_encoder_takes_only_the_encoder_of_t5(spec_for):
    spec = spec_for("dual-encoder", "model.lora={}", "training.max_steps=1", kind="t5")
    run(jobs.train, spec)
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
    save_best(trainer, spec, 0.0)
    merge_saved(spec)
    torch.testing.assert_close(find_task(task).from_pretrained(str(spec.model_dir)).state_dict(), after)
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
    with pytest.raises(InputError, match="quantized already"):
        make_trainer(make_spec(tmp_path / "again", task, base, LORA, FOUR_BITS))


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


def dtypes(model, is_trained):
    return {each.dtype for each in model.parameters() if each.requires_grad == is_trained}


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        ([], torch.float32),
        (["training.bf16=true"], torch.bfloat16),
        (["training.bf16=true", "model.config.dtype=float32"], torch.float32),
        (["model.config.dtype=bfloat16"], torch.bfloat16),
    ],
)
def test_only_the_frozen_base_is_held_in_16_bits(spec_for, options, frozen):
    trainer = make_trainer(spec_for("text-classification", LORA, "training.max_steps=1", *options))
    trainer.train()
    assert (dtypes(trainer.model, False), dtypes(trainer.model, True)) == ({frozen}, {torch.float32})


def test_a_model_that_is_trained_whole_stays_in_float32_under_bf16(spec_for):
    assert dtypes(make_trainer(spec_for("causal-lm", "training.bf16=true")).model, True) == {torch.float32}


def test_an_update_that_bf16_would_round_away_is_in_the_winner_and_in_its_check(spec_for, monkeypatch):
    options = ("training.bf16=true", "training.max_steps=1", "training.learning_rate=1e-3")
    spec = spec_for("causal-lm", LORA, *options, kind="llama")
    scored, saved = saved_and_scored(spec)
    layer, weight = scored.model.model.layers[0].mlp.up_proj, saved.model.layers[0].mlp.up_proj.weight
    base, update = layer.base_layer.weight, layer.get_delta_weight("default")
    assert ((base + update).bfloat16() == base).float().mean() > 0.9
    assert (weight - base - update).norm() < 0.05 * update.norm()

    built, build = [], trial_trainer.build_trainer
    monkeypatch.setattr(
        trial_trainer, "build_trainer", lambda *given: built.append(build(*given)) or built[0]
    )
    run(jobs.test, spec)
    assert not built[0].args.bf16


@pytest.mark.parametrize(
    ("task", "architecture", "overrides"),
    [
        ("causal-lm", "GPT2LMHeadModel", ["model.config.n_layer=2"]),
        ("seq2seq", "BartForConditionalGeneration", []),
        ("dual-encoder", "BertForMaskedLM", []),
        ("text-classification", "BertForMaskedLM", []),
        ("text-regression", "RobertaForSequenceClassification", []),
    ],
)
def test_qlora_saves_the_scored_model_as_a_plain_one(tmp_path, task, architecture, overrides):
    base = save_as(architecture, tmp_path / "base", hidden_size=64)
    options = (LORA, FOUR_BITS, "training.max_steps=2", "training.learning_rate=0.5", *overrides)
    scored, saved = saved_and_scored(spec := make_spec(tmp_path / "trial", task, base, *options))
    assert {each.weight.quant_type for each in scored.modules() if hasattr(each, "compute_dtype")} == {"nf4"}
    assert dtypes(scored, True) == dtypes(saved, True) == {torch.float32}
    assert "quant" not in (spec.model_dir / "config.json").read_text()
    ids = torch.tensor([[3, 5, 6, 7, 8, 1]])
    with torch.no_grad():
        torch.testing.assert_close(saved(input_ids=ids)[0], scored(input_ids=ids)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("bf16", "dtype", "error"), [(False, torch.float32, 1e-4), (True, torch.bfloat16, 0.05)]
)
def test_qlora_is_exact_when_split_and_its_winner_is_served(tmp_path, bf16, dtype, error):
    base = save_as("LlamaForCausalLM", tmp_path / "base", make_tokenizer("llama"), hidden_size=64)
    options = (LORA, FOUR_BITS, f"training.bf16={bf16}", "training.max_steps=2")
    spec = make_spec(tmp_path / "trial", "causal-lm", base, *options)
    updates = []
    for max_rows in (None, 5):
        trainer = make_trainer(spec, max_rows)
        trained = torch.nn.ParameterList(each for each in trainer.model.parameters() if each.requires_grad)
        before = weights(trained)
        trainer.train()
        updates.append(weights(trained) - before)
    assert (trainer.settled_batch_size, trainer.exactness) == (5, "exact")
    assert (updates[0] - updates[1]).norm() < error * updates[0].norm()
    assert {each.compute_dtype for each in trainer.model.modules() if hasattr(each, "compute_dtype")} == {
        dtype
    }

    run(jobs.train, spec)
    assert [type(each) for each in run(jobs.test, spec)] == [records.Tested]
    assert "error" not in Served(str(spec.model_dir)).predict("w1 w2")


def test_a_condition_cannot_lead_to_four_bits_without_adapters(spec_for):
    spec = spec_for("causal-lm", LORA, FOUR_BITS)
    spec.settings["model"]["lora"] = None
    assert jobs.train(spec, lambda record: None).reason.endswith("Set model.lora")


@pytest.mark.parametrize(("gpus", "asked"), [(0, {"": torch.device("cpu")}), (1, None)])
def test_four_bits_stay_off_a_gpu_that_the_trial_was_not_given(spec_for, monkeypatch, gpus, asked):
    """Without a device map, the quantizer takes any GPU, and Ray hides none from a job that has none."""
    maps = []
    monkeypatch.setattr(
        Bnb4BitHfQuantizer, "update_device_map", lambda _, given: maps.append(given) or {"": "cpu"}
    )
    built_in_components(replace(spec_for("causal-lm", LORA, FOUR_BITS), gpus=gpus), for_test=False)
    assert maps == [asked]


def test_running_out_of_memory_while_quantizing_is_a_collapse(spec_for, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("bitsandbytes.functional.quantize_4bit", fail)
    ended = jobs.train(spec_for("causal-lm", LORA, FOUR_BITS), lambda record: None)
    assert ended.outcome == "collapsed" and ended.reason.endswith("Cause: CUDA out of memory")

import pytest
import transformers

from tests.trials.tasks.support import make_trainer, weights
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

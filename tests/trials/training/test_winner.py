"""The winner's job reloads the saved model, and accepts it only if it is the one that was scored."""

import copy
import itertools
import json
import math
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import Trainer, TrainerCallback

from tests.trials.batching.real_trainers import sft
from tests.trials.training.support import OwnLoss, Pairs, arguments, collate, flat, gap, make_rows, parts, run
from trials import records
from trials.records import Caveat, Ended, Rejected
from trials.training import jobs

BERT = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = [{"input_ids": row["x1"][:2] * 2, "labels": row["labels"]} for row in make_rows()]


def reloaded(spec):
    sent = []
    assert jobs.test(spec, sent.append) == Ended("completed")
    return sent


def bert(model_class=transformers.BertForSequenceClassification):
    return model_class(transformers.BertConfig(**BERT, intermediate_size=8, num_labels=3))


def on_tokens(model, **others):
    return {"model": model, "args": arguments(), "train_dataset": TOKENS, "eval_dataset": TOKENS} | others


class Forgetful(Pairs):
    """Keeps a running shift that its state dict lacks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(3), persistent=False)
        self.head.register_forward_hook(self.shifted)

    def shifted(self, head, inputs, logits):
        if self.training:
            self.shift.copy_(torch.arange(3))
        return logits + self.shift


class Averaging(Trainer):
    """Evaluates halved weights, as one with a moving average evaluates others than it trains."""

    def evaluate(self, *args, **kwargs):
        scale = 0.5 if self.is_in_train else 1
        self.model.head.weight.data *= scale
        metrics = super().evaluate(*args, **kwargs)
        self.model.head.weight.data /= scale
        return metrics


def with_adapters(unfreeze=False):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(bert(), LoraConfig(task_type="SEQ_CLS", r=2))
    model.base_model.model.bert.embeddings.requires_grad_(unfreeze)
    return on_tokens(model)


def with_added_adapter(settings):
    from peft import LoraConfig

    model = bert()
    model.add_adapter(LoraConfig(r=2, target_modules=["value"], modules_to_save=["classifier"]))
    return on_tokens(model)


def with_prompt(kind, **options):
    import peft

    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=2, **options)
    shape = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2, initializer_range=0.5)
    rows = [
        {"input_ids": row["input_ids"], "labels": row["input_ids"], "attention_mask": [1] * 4}
        for row in TOKENS
    ]
    return on_tokens(
        peft.get_peft_model(transformers.GPT2LMHeadModel(shape), config),
        train_dataset=rows,
        eval_dataset=rows,
    )


def noisy(rows):
    batch = collate(rows)
    batch["x1"]["input_ids"] = torch.randint_like(batch["x1"]["input_ids"], 1, 30)
    return batch


class Annealed(OwnLoss):
    def loss_of(self, model, inputs, logits):
        return super().loss_of(model, inputs, logits) / (1 + self.state.global_step)


@pytest.mark.parametrize(
    "build",
    [
        lambda _: parts(Pairs(0.3, max_rows=3, norm=nn.LayerNorm)),
        lambda _: parts(args=arguments(bf16=True)),
        lambda _: parts(data_collator=noisy),
        lambda _: parts(trainer_class=Annealed),
        lambda _: on_tokens(bert()),
        lambda _: with_adapters(),
        with_added_adapter,
        lambda _: with_prompt("PromptEncoderConfig", encoder_hidden_size=8),
        lambda _: with_prompt("PrefixTuningConfig", prefix_projection=True, encoder_hidden_size=8),
    ],
    ids=[
        "split",
        "bf16",
        "random collator",
        "loss by step",
        "transformers",
        "peft",
        "add_adapter",
        "p-tuning",
        "prefix",
    ],
)
def test_a_sound_model_passes(trial, build):
    assert reloaded(trial(build).spec) == []


@pytest.mark.parametrize("is_wrapped", [True, False], ids=["get_peft_model", "add_adapter"])
def test_an_adapter_brings_the_random_weights_that_it_was_trained_on(trial, tmp_path, is_wrapped):
    from peft import LoraConfig, PeftModel, get_peft_model

    bert(transformers.BertForMaskedLM).save_pretrained(tmp_path / "base")  # It has no pooler.
    built = []

    def base():
        return transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")

    def build(settings):
        model, config = base(), LoraConfig(task_type="SEQ_CLS", r=2, modules_to_save=["classifier"])
        built.append(model.bert.pooler.dense.weight)
        return on_tokens(get_peft_model(model, config) if is_wrapped else model.add_adapter(config) or model)

    spec = trial(build).spec
    assert reloaded(spec) == []
    loaded = PeftModel.from_pretrained(base(), spec.model_dir)
    assert torch.equal(loaded.bert.pooler.dense.weight, built[0])
    added = [name for name in load_file(spec.model_dir / "adapter_model.safetensors") if "lora_" not in name]
    assert {name.split(".")[-2] for name in added} == {"dense", "classifier"} and len(added) == 4


@pytest.mark.parametrize(
    "build",
    [
        lambda _: parts(Forgetful(), test_dataset=make_rows()),
        lambda _: parts(trainer_class=Averaging),
        lambda _: with_adapters(unfreeze=True),
    ],
    ids=["unsaved buffer", "other weights evaluated", "trained outside the adapters"],
)
def test_a_model_that_lost_what_was_scored_is_rejected_and_not_tested(trial, build):
    ran = trial(build)
    [rejected] = reloaded(ran.spec)
    assert isinstance(rejected, Rejected)
    assert f"where the trained one gave {min(ran.scores):.5g}" in rejected.reason


@pytest.mark.parametrize(
    "build",
    [with_added_adapter, lambda _: with_prompt("PromptEncoderConfig", encoder_hidden_size=8)],
    ids=["add_adapter", "p-tuning"],
)
def test_adapters_that_trainer_cannot_reload_go_on_from_their_checkpoint(trial, build):
    assert gap(run(trial(build, stop_at=4).spec), trial(build)) == 0


class Taught(OwnLoss):
    """Keeps a moving average of the model, as DPO's `sync_ref_model` does, and pulls the model towards it."""

    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        self.add_callback(type("Moving", (TrainerCallback,), {"on_step_end": self.move}))

    def move(self, *args, **kwargs):
        self.teacher.head.weight.lerp_(self.model.head.weight.detach(), 0.5)

    def loss_of(self, model, inputs, logits):
        pull = (logits - self.teacher(**inputs)["logits"]).pow(2).mean()
        return super().loss_of(model, inputs, logits) + pull


class Warming(Taught):
    weight = 0

    def move(self, *args, **kwargs):
        self.weight += 0.1

    def loss_of(self, model, inputs, logits):
        return OwnLoss.loss_of(self, model, inputs, logits) + self.weight * logits.pow(2).mean()


class ScoringTheTeacher(Taught):
    def prediction_step(self, model, *args, **kwargs):
        return super().prediction_step(self.teacher, *args, **kwargs)


class Swapping(Averaging, Taught):
    pass


def scheduled(settings):
    weights = []
    growing = type("Growing", (TrainerCallback,), {"on_step_end": lambda *args, **kwargs: weights.append(1)})

    def loss(outputs, labels, num_items_in_batch):
        return nn.functional.cross_entropy(outputs["logits"], labels) * (1 + len(weights))

    return parts(callbacks=[growing], compute_loss_func=loss)


@pytest.mark.parametrize(
    ("build", "verdict"),
    [
        (lambda _: parts(trainer_class=Taught, compute_metrics=None), Caveat),
        (lambda _: parts(trainer_class=Warming, compute_metrics=None), Caveat),
        (scheduled, Caveat),
        (lambda _: parts(trainer_class=ScoringTheTeacher, compute_metrics=None), Rejected),
        (lambda _: parts(trainer_class=Swapping, compute_metrics=None), Rejected),
        (lambda _: parts(Forgetful(), trainer_class=OwnLoss, compute_metrics=None), Rejected),
    ],
    ids=["teacher", "annealed", "closure", "teacher scored", "weights swapped", "unsaved buffer"],
)
def test_state_of_the_loss_rejects_no_model_that_was_itself_scored(trial, build, verdict):
    assert [type(each) for each in reloaded(trial(build).spec)] == [verdict]


def test_a_random_evaluation_does_not_excuse_other_weights(trial):
    spec = trial(lambda _: parts(data_collator=noisy)).spec
    weights = load_file(spec.model_dir / "model.safetensors")
    save_file(weights | {"head.bias": weights["head.bias"] + 0.1}, spec.model_dir / "model.safetensors")
    assert [type(each) for each in reloaded(spec)] == [Rejected]


def test_a_metric_that_differs_rejects_the_model_only_if_the_predictions_do(trial):
    class Flipping(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            model.sign = -1

    def calibrated(settings):
        model = Pairs()
        model.sign = 1
        signed = {"preprocess_logits_for_metrics": lambda logits, labels: logits * model.sign}
        return parts(model, eval_dataset=make_rows(), callbacks=[Flipping()], **signed)

    def counting(settings):
        calls = itertools.count(1)
        return parts(compute_metrics=lambda _: {"accuracy": next(calls)})

    specs = (trial(build, metric="accuracy", goal="maximize").spec for build in (calibrated, counting))
    assert [type(each) for spec in specs for each in reloaded(spec)] == [Rejected, Caveat]


def test_a_metric_of_sampled_predictions_rejects_no_model(trial):
    def build(settings):
        sampled = {"preprocess_logits_for_metrics": lambda logits, labels: logits + torch.randn_like(logits)}
        return parts(compute_metrics=lambda each: {"quality": each.predictions.mean()}, **sampled)

    assert [type(each) for each in reloaded(trial(build, metric="quality").spec)] == [Caveat]


def test_what_could_not_be_checked_is_a_caveat(trial):
    class Stateful(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.seen = []

        def on_evaluate(self, *args, **kwargs):
            self.seen.append(1)

    [caveat] = reloaded(trial(lambda _: parts(callbacks=[Stateful()])).spec)
    assert caveat.text.startswith("its saved model could not be checked: AttributeError")


def test_an_earlier_releases_model_is_tested_unchecked(trial):
    spec = trial(lambda _: parts(test_dataset=make_rows())).spec
    (spec.model_dir / "score.json").write_text(json.dumps({"format": 1, "score": 1, "batch_size": 8}))
    assert [type(each) for each in reloaded(spec)] == [Caveat, records.Tested]


def test_a_model_that_from_pretrained_builds_differently_says_so(trial):
    def build(settings):
        model = bert()
        model.classifier = nn.Sequential(nn.Linear(8, 3))
        return on_tokens(model)

    [caveat] = reloaded(trial(build).spec)
    assert (
        "from_pretrained does not load its model (it makes a model that differs in classifier" in caveat.text
    )


class Scaled(transformers.BertForSequenceClassification):
    def __init__(self, config, scale=1.0):
        super().__init__(config)
        self.scale = scale


def test_what_a_script_sets_outside_the_weights_and_the_config_is_named(trial):
    def activated(settings):
        model = bert()
        model.bert.pooler.activation, model.dropout.p = nn.ReLU(), 0.3
        return on_tokens(model)

    cases = {"scale": lambda _: on_tokens(Scaled(bert().config, 3.0)), "bert.pooler.activation": activated}
    for name, build in cases.items():
        [caveat] = reloaded(trial(build).spec)
        assert (
            f"from_pretrained does not load its model (it makes a model that differs in {name}" in caveat.text
        )


def test_a_built_in_task_without_a_test_split_is_checked_in_silence(classifier):
    spec = classifier("model.lora.rank=2", "training.bf16=true", "training.learning_rate=0.05")
    rows = {name: count for name, count in spec.splits.rows.items() if name != "test"}
    spec = replace(spec, splits=replace(spec.splits, rows=rows))
    run(spec)
    assert reloaded(spec) == []


@pytest.mark.parametrize("damage", ["weights", "tokenizer", "file"])
def test_a_built_in_tasks_folder_must_give_its_score_alone(classifier, damage):
    spec = run(classifier("training.learning_rate=0.05")).spec
    path = spec.model_dir / ("tokenizer.json" if damage == "tokenizer" else "model.safetensors")
    if damage == "weights":
        weights = load_file(path)
        save_file(weights | {"classifier.weight": -weights["classifier.weight"]}, path, {"format": "pt"})
    elif damage == "tokenizer":
        saved = json.loads(path.read_text())
        saved["post_processor"] = None
        saved["normalizer"] = {"type": "Replace", "pattern": {"Regex": r"\w+"}, "content": "?"}
        path.write_text(json.dumps(saved))
    else:
        path.write_bytes(b"torn")
    assert [type(each) for each in reloaded(spec)] == [Rejected]


def test_a_sentence_transformer_loads_with_its_library_and_resumes(trial, base_model):
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

    texts = ["a " * length for length in range(1, 9)]
    rows = Dataset.from_dict({"one": texts, "other": texts[::-1], "score": [0.0, 1.0] * 4})

    def build(settings):
        model = library.SentenceTransformer(str(base_model("bert")), device="cpu")
        args = library.SentenceTransformerTrainingArguments(per_device_train_batch_size=4, num_train_epochs=1)
        trainer = {"trainer_class": library.SentenceTransformerTrainer, "loss": CosineSimilarityLoss(model)}
        return {"model": model, "args": args, "train_dataset": rows, "eval_dataset": rows} | trainer

    ran = run(trial(build, {"learning_rate": 0.05}, stop_at=1).spec)
    assert "goes on from its checkpoint at step 1" in ran.notices
    assert reloaded(ran.spec) == []
    loaded = library.SentenceTransformer(str(ran.spec.model_dir), device="cpu")
    assert torch.equal(flat(loaded.state_dict()), ran.witness.weights)


def saving(save):
    subclass = type("Saving", (Trainer,), {"save_model": lambda self, folder: save(self.model, folder)})
    return lambda _: parts(trainer_class=subclass)


def test_a_trainers_own_files_are_kept_beside_the_weights(trial):
    spec = trial(saving(lambda model, folder: torch.save(model.state_dict(), f"{folder}/own.pt"))).spec
    own, standard = torch.load(spec.model_dir / "own.pt"), load_file(spec.model_dir / "model.safetensors")
    assert torch.equal(flat(own), flat(standard))
    assert reloaded(spec) == []

    head = saving(lambda model, folder: save_file(model.head.state_dict(), f"{folder}/model.safetensors"))
    spec = trial(head).spec
    assert load_file(spec.model_dir / "model.safetensors").keys() == {"weight", "bias"}
    assert "only the weights in state_dict/" in reloaded(spec)[0].text


def test_a_way_of_saving_that_fails_or_changes_the_model_is_named(trial):
    ran = trial(saving(lambda model, folder: math.sqrt(-1)))
    assert [each.text[:37] for each in ran.of(Caveat)] == ["the script's own way of saving failed"]
    assert reloaded(ran.spec) == []
    ended = trial(saving(lambda model, folder: model.double()), expect="failed").ended
    assert "changes the model as it saves it" in ended.reason


def test_a_metric_that_depends_on_the_split_is_named_and_is_no_objective(trial):
    def build(settings):
        trainer_class, keywords = sft()
        config_class, fields = keywords.pop("args")  # They have `bf16=False`, which a CPU needs.
        return keywords | {"trainer_class": trainer_class, "args": config_class(**fields, max_steps=1)}

    split = {"memory": {"max_micro_batch": 3}}
    ran = trial(build, **split)
    assert ran.notices == "these metrics depend on how batches were split: mean_token_accuracy"
    assert reloaded(ran.spec) == []
    failed = trial(build, metric="mean_token_accuracy", goal="maximize", expect="failed", **split)
    assert "mean_token_accuracy depends on how batches are split" in failed.ended.reason
    assert "Choose another metric" in failed.ended.reason

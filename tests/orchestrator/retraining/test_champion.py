"""The champion is rebuilt and compared fairly, or not at all. A real Trainer scores it, without Ray."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import BertConfig, BertForSequenceClassification, BertModel, Trainer

from orchestrator.retraining.custom import evidence
from orchestrator.retraining.custom.champion import Champion, Misfit
from orchestrator.retraining.custom.reads import names_data
from orchestrator.retraining.custom.settings import Differences
from orchestrator.retraining.decision import CannotScore
from tests.trials.training.support import accuracy, arguments, make_rows, make_spec, parts, run
from trials.scoring.evaluation import OWN_SECTION, Examples
from trials.spec import Settings
from trials.training.scoring.custom import score_custom

SETTINGS = {"width": 4, "length": 3, "margin": 0.1, "pooling": "mean", "day": 0, "shift": 0, "order": 0}


class Words(nn.Module):
    def __init__(self, width, pooling):
        super().__init__()
        self.embedding, self.head, self.pooling = nn.Embedding(50, width), nn.Linear(width, 3), pooling

    def forward(self, ids, labels=None):
        return {"logits": self.head(getattr(self.embedding(ids), self.pooling)(1))}


def build(settings):
    given = settings["model"]

    def rows(seed):
        rng = random.Random(seed)
        texts = [[rng.randrange(40) for _ in range(4)] for _ in range(16)]
        labels = [(text[0] + given["order"]) % 3 for text in texts]
        ids = [torch.tensor(text[: given["length"]]) + given["shift"] for text in texts]
        return [{"ids": each, "labels": label} for each, label in zip(ids, labels, strict=True)]

    def loss(outputs, labels, num_items_in_batch):
        return nn.functional.multi_margin_loss(outputs["logits"], labels, margin=given["margin"])

    return {
        "trainer_class": Trainer,
        "model": Words(given["width"], given["pooling"]),
        "args": arguments(num_train_epochs=1, per_device_eval_batch_size=16),
        "train_dataset": rows("train"),
        "eval_dataset": rows(given.get("validation", "validation")),
        "test_dataset": rows(given["day"]),
        "compute_loss_func": loss,
        "compute_metrics": accuracy,
    }


def tree(**changes):
    return {"model": SETTINGS | changes, "data": {}, "training": {}}


class Models:
    def __init__(self, root):
        self._folders = (root / str(number) for number in itertools.count())
        self.champion = self.trained()
        self.registered = self.score(self.champion, tree())

    def trained(self, **changes):
        return run(make_spec(next(self._folders), build, own=tree(**changes))).spec.model_dir

    def score(self, folder, settings):
        model, sent = {OWN_SECTION: settings["model"]} | ({"name": str(folder)} if folder else {}), []
        spec = replace(make_spec(next(self._folders), build), settings=Settings(settings | {"model": model}))
        try:
            score_custom(spec, sent.append)
        except RuntimeError as error:
            raise Misfit(error) from None
        return sent[0].statistics

    def against(self, metric="accuracy", swept=(), by_code=None, **changes):
        """`by_code` has changes that the script's code or its data make, and no setting."""

        def score(settings, folder=self.champion):
            return self.score(folder, settings | {"model": settings["model"] | (by_code or {})})

        differences = Differences.between(tree(), tree(**changes), swept, lambda text: False)
        challenger = score(tree(**changes), folder=None)
        return Champion(score, self.registered, differences, bool(by_code)).against(challenger, metric)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


def test_it_keeps_what_shapes_its_model_and_inputs(models):
    found, notes = models.against(width=6, length=4, pooling="sum")
    assert found.metrics == models.registered.metrics
    assert notes == ["the champion was scored with its own model.width, model.length, model.pooling"]


def test_it_takes_a_setting_that_chooses_the_test_data(models):
    found, notes = models.against(width=6, day=1)
    assert found.metrics == models.score(models.champion, tree(day=1)).metrics != models.registered.metrics
    assert notes[:2] == [
        "the champion was scored with today's model.day",
        "the champion was scored with its own model.width",
    ]


def test_both_losses_have_the_challengers_margin(models):
    changes = {"width": 6, "margin": 2.0, "pooling": "sum"}
    found, notes = models.against("loss", ["model"], **changes)
    assert found.metrics == models.score(models.champion, tree(margin=2.0)).metrics
    assert found.metrics["loss"] > models.registered.metrics["loss"] + 0.5
    assert notes == ["the champion was scored with its own model.width, model.pooling"]


def test_a_swept_setting_that_changes_the_test_examples_is_pointed_out(models):
    assert "the two models got other test examples" in models.against(swept=["model.day"], day=1)[1]


@pytest.mark.parametrize(
    ("by_code", "problem"),
    [
        ({"width": 6}, "size mismatch"),
        ({"order": 1}, "have other labels now"),
        ({"order": 1, "day": 1}, "have other labels now"),
        ({"pooling": "sum"}, "other outputs for the same batch"),
    ],
)
def test_a_champion_that_no_longer_fits_is_not_compared(models, by_code, problem):
    with pytest.raises(CannotScore, match=f"(?s){problem}.*delete its alias"):
        models.against(by_code=by_code)


def test_other_weights_labels_or_tokens_do_not_fit(models):
    then = replace(models.registered, label_names=["a", "b"], vocabulary="one")
    assert evidence.misfit(then, then, True) is None
    changes = {"weights": then.weights + 1e-3, "label_names": ["b", "a"], "vocabulary": "other"}
    assert all(evidence.misfit(then, replace(then, **{key: changes[key]}), False) for key in changes)


def test_a_vocabulary_that_only_the_script_knows_is_doubted_once_it_changes(models):
    then = models.registered
    assert evidence.may_misread(then, models.score(models.champion, tree(shift=1)))
    assert not evidence.may_misread(then, models.score(models.champion, tree(day=1)))


def test_test_examples_that_it_has_trained_on_are_noticed(models):
    then = models.registered
    assert evidence.has_trained_on_test_data(then, replace(then, test=then.train, train=then.test))
    assert not evidence.has_trained_on_test_data(then, then)


def test_the_fingerprint_follows_each_split_and_the_initial_model(models):
    changes = [{}, {"day": 1}, {"validation": 1}, {"width": 6}, {"margin": 1.0}]
    found = [models.score(None, tree(**each)).fingerprint for each in changes]
    assert len(set(found[:-1])) == 4 and found[-1] == found[0] is not None


def scored(folder, build, saved=None, metric="loss"):
    model, sent = {OWN_SECTION: {}} | ({"name": str(saved)} if saved else {}), []
    score_custom(replace(make_spec(folder, build, own={"model": model}), metric=metric), sent.append)
    return sent[0].statistics


def test_an_adapter_still_fits_when_the_head_that_it_replaces_is_drawn_anew(tmp_path):
    sizes = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "intermediate_size"), 1)
    BertModel(BertConfig(hidden_size=4, vocab_size=9, **sizes)).save_pretrained(tmp_path)

    def with_rows(count):
        def build(settings):
            rows = [{"input_ids": [word], "labels": word % 2} for word in torch.randperm(count).tolist()]
            base = BertForSequenceClassification.from_pretrained(tmp_path)
            model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=1))
            sets = dict.fromkeys(("train_dataset", "eval_dataset", "test_dataset"), rows)
            return {"model": model, "args": arguments(num_train_epochs=1), **sets}

        return build

    saved = run(make_spec(tmp_path / "trial", with_rows(8))).spec.model_dir
    then, now = (scored(tmp_path / str(count), with_rows(count), saved) for count in (8, 9))
    assert evidence.misfit(then, now, False) is None


class WithEvaluator(Trainer):
    evaluator = SimpleNamespace(name="sts-dev")


@pytest.mark.parametrize(
    ("metric", "test", "name", "rows"),
    [
        ("news_accuracy", make_rows(5), "accuracy", 5),
        ("sts-dev_accuracy", make_rows(5), "accuracy", 5),
        ("sts-dev_loss", {"sts-test": make_rows(5), "other": make_rows(7)}, "sts-test_loss", 5),
        ("news_loss", {"news": make_rows(5), "tweets": make_rows(7)}, "news_loss", 5),
        ("minus_loss", make_rows(5), "minus_loss", 5),
    ],
)
def test_a_metric_may_lack_the_name_of_its_validation_data_in_the_test(tmp_path, metric, test, name, rows):
    given = parts(trainer_class=WithEvaluator, eval_dataset={"news": make_rows(2)}, test_dataset=test)
    found = scored(tmp_path, lambda settings: given, metric=metric)
    assert (found.name_of(metric), found.test.count) == (name, rows)


def test_copies_of_one_relabelled_example_are_no_new_order_of_labels(models):
    then = replace(models.registered, test=Examples(2, ["ok", "old"], ["0", "1"], True))
    now = replace(then, test=Examples(4, ["ok"] * 3 + ["new"], ["1"] * 4, True))
    assert evidence.misfit(then, now, False) is None


def test_data_paths_secrets_and_trainers_arguments_are_todays(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "config.json").touch()
    inputs = [str(tmp_path / name) for name in ("new.csv", "base")]

    def settings(data, base, smoothing, length, token, **args):
        script = {"args": args, "env": {"HF_TOKEN": token}, "argv": [f"test={data}", "--base", base]}
        training = {"label_smoothing_factor": smoothing, "max_length": length}
        return {"model": {}, "data": {"files": {"test": data}}, "training": training, "script": script}

    old = settings("old.csv", "/gone", 0.1, 64, "***", dropped=1)
    new = settings("new.csv", inputs[1], 0.2, 128, "hf_x", added=2)
    found = Differences.between(old, new, [], lambda text: names_data(text, tmp_path, inputs))
    first, *_, last = map(found.settings, found.candidates())
    assert (first, last) == (settings("new.csv", "/gone", 0.2, 64, "hf_x", dropped=1), new)


def test_it_keeps_a_swept_value_that_is_only_masked_like_a_secret():
    stored = {"model": {"token": "***", "api_key": "***"}}
    todays = {"model": {"token": "last", "api_key": "letmein99"}}
    params = {"model.token": "first", "model.api_key": "***"}
    found = Differences.between(stored, todays, list(params), lambda text: False, params)
    (kept,) = found.candidates()
    assert found.settings(kept) == {"model": {"token": "first", "api_key": "letmein99"}}

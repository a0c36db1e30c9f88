"""`training.class_weights` gives torch's weighted loss on the whole batch, however the batch is split."""

import json

import numpy
import pytest
import torch
import transformers
from jsonschema import Draft202012Validator
from sklearn.utils.class_weight import compute_class_weight

from orchestrator.cluster.loss_verdicts import LossVerdicts
from orchestrator.config.json_schema import json_schema
from orchestrator.config.loader import load_config
from orchestrator.config.schema.search_space import grid
from orchestrator.sweep.smoke.settings import changed, suspects
from tests.trials.tasks.support import LORA, make_rows, make_spec, make_trainer, save_as, scores, weights
from trials.errors import InputError
from trials.tasks.metrics.class_weights import (
    balanced_class_weights,
    balanced_positive_weights,
    named_weights,
)
from trials.training.setup.components import built_in_components

SINGLE, MULTI = "text-classification", "multi-label-classification"
KEY, SMOOTHING = "training.class_weights", "training.label_smoothing_factor=0.2"
FEW_STEPS = "training.max_steps=4"


def trained_stock(spec, args, by_name):
    """Trains a stock Trainer with torch's own loss. It skips a batch for which torch has no number."""
    given = built_in_components(spec, for_test=False).keywords
    weight = torch.tensor([float(by_name.get(name, 1)) for name in given["model"].config.id2label.values()])
    if spec.task == MULTI:
        criterion = torch.nn.BCEWithLogitsLoss(pos_weight=weight)
    else:
        criterion = torch.nn.CrossEntropyLoss(weight, label_smoothing=args.label_smoothing_factor)

    def loss(outputs, labels, num_items_in_batch):
        value = criterion(outputs.logits, labels)
        return value if value.isfinite() else outputs.logits.sum() * 0

    parts = {name: given[name] for name in ("model", "data_collator", "train_dataset")}
    stock = transformers.Trainer(args=args, compute_loss_func=loss, **parts)
    stock.train()
    return stock


def logged_losses(trainer):
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def assert_as_stock(spec, by_name, max_rows):
    split = make_trainer(spec, max_rows)
    untrained = weights(split.model)
    split.train()
    stock = trained_stock(spec, split.args, by_name)
    assert (split.exactness, split.settled_batch_size) == ("exact", max_rows)
    assert (weights(split.model) - weights(stock.model)).abs().max() < 1e-5
    assert (weights(split.model) - untrained).abs().max() > 1e-3
    assert logged_losses(split) == pytest.approx(logged_losses(stock), abs=1e-4)
    return split


@pytest.mark.parametrize(
    ("task", "by_name", "others", "kind"),
    [
        (SINGLE, {"yes": 7, "no": 0.2}, [LORA], "llama"),
        (SINGLE, {"yes": 7, "no": 0}, [SMOOTHING], "bert"),
        (MULTI, {"third": 7, "even": 0}, [], "bert"),
        (MULTI, {"third": 7}, [LORA], "llama"),
    ],
)
def test_a_split_batch_trains_as_torchs_loss_on_the_whole(spec_for, task, by_name, others, kind):
    assert_as_stock(spec_for(task, f"{KEY}={json.dumps(by_name)}", FEW_STEPS, *others, kind=kind), by_name, 2)


def test_a_batch_without_weight_has_no_loss(spec_for):
    small = ("training.batch_size=3", "training.max_steps=8")
    spec = spec_for(SINGLE, f"{KEY}={{no: 0, maybe: 0}}", SMOOTHING, *small)
    assert 0 in logged_losses(assert_as_stock(spec, {"no": 0, "maybe": 0}, 2))


def test_weights_follow_the_names_into_a_kept_head(tmp_path):
    names = dict(enumerate(["yes", "never", "no", "maybe"]))
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    base = save_as("BertForSequenceClassification", tmp_path / "base", id2label=names, **no_dropout)
    spec = make_spec(tmp_path / "trial", SINGLE, base, f"{KEY}={{yes: 7}}", FEW_STEPS)
    assert assert_as_stock(spec, {"yes": 7}, 5).model.config.id2label == names


@pytest.mark.parametrize("task", [SINGLE, MULTI])
def test_balanced_counts_the_trained_rows_and_leaves_the_scores(spec_for, task):
    plain = make_trainer(spec_for(task))
    balanced = make_trainer(spec_for(task, f"{KEY}=balanced", "data.max_rows=20"), max_rows=5)
    answers = numpy.array([row["labels"] for row in balanced.train_dataset])
    if task == SINGLE:
        expected = compute_class_weight("balanced", classes=numpy.arange(3), y=answers)
    else:
        expected = (1 - answers).sum(0) / answers.sum(0)
    assert len(answers) == 20 and balanced.class_weights.tolist() == pytest.approx(expected)
    assert scores(balanced, task) == pytest.approx(scores(plain, task))
    assert plain.compute_loss_func is None


def test_a_label_that_cannot_be_balanced_has_the_weight_one():
    assert balanced_class_weights(numpy.array([0, 2, 2, 2]), 4) == pytest.approx([2, 1, 2 / 3, 1])
    assert balanced_positive_weights(numpy.array([[1, 0, 1], [1, 0, 0], [1, 0, 0]])).tolist() == [1, 1, 2]


def test_labels_may_look_like_other_values(spec_for):
    names = ["007", "1.5", "a.b c", "null", "true"]
    rows = [row | {"label": names[at % 5]} for at, row in enumerate(make_rows(SINGLE, 10, 0))]
    written = f"{KEY}={{007: 2, 1.5: 3, a.b c: 4, null: 5, true: 6}}"
    spec = spec_for(SINGLE, written, train=rows, validation=rows)
    found = named_weights(spec.settings[KEY], spec.splits.labels)
    assert dict(zip(spec.splits.labels, found, strict=True)) == dict(zip(names, range(2, 7), strict=True))


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("balance", "Did you mean balanced"),
        ("[1, 2, 3]", "must be 'balanced' or a mapping"),
        ("{yes: -1}", "class_weights.yes: got -1, but it must be at least 0"),
        ("{yes: .inf}", "must be finite"),
        ("{yes: null}", "must be a number"),
        ("{mabye: 2}", "class_weights.mabye: there is no label 'mabye'. Did you mean maybe"),
        ("{yes: 0, no: 0, maybe: 0}", "every label has the weight 0"),
    ],
)
def test_bad_weights_are_refused(spec_for, written, message):
    with pytest.raises(InputError, match=message):
        make_trainer(spec_for(SINGLE, f"{KEY}={written}"))


def test_whole_mappings_and_single_weights_can_be_swept(tmp_path):
    config = {"task": SINGLE, "model": "org/tiny", "data": {"hub": "org/rows"}}

    def load(**sections):
        (tmp_path / "x.yaml").write_text(json.dumps(config | sections))
        return load_config(tmp_path / "x.yaml")

    values = [None, "balanced", {"a.b": 2.0}]
    whole = load(parameters={KEY: values})
    assert [whole.settings(params)[KEY] for params in grid(whole.config.parameters)] == values
    one = load(training={"class_weights": {"a.b": 2}}, parameters={f"{KEY}.c": {"min": 1, "max": 5}})
    assert one.settings({f"{KEY}.c": 3.5})[KEY] == {"a.b": 2, "c": 3.5}
    assert all(changed(one.settings({}), each) for each in suspects(one.settings({}), one.catalog))
    for loaded in (whole, one, load(training={"class_weights": "balanced"}, parameters={})):
        Draft202012Validator(json_schema()).validate(loaded.resolved())


def test_a_verdict_on_one_kind_of_weights_is_not_borrowed_for_another():
    kinds = [None, "balanced", {"a": 2.0}, {"a": 0.0}, {"a.b": 2.0}]
    for checked in kinds:
        verdicts = LossVerdicts()
        verdicts.add(SINGLE, {"training": {"class_weights": checked}}, {"status": "exact"})
        assert [each for each in kinds if verdicts.known(SINGLE, {"training": {"class_weights": each}})] == [
            checked
        ]

"""A checkpoint's head goes on under the labels that it was trained for, or is made anew with a notice."""

import json
from itertools import permutations

import pytest
import torch
import transformers

from tests.trials.tasks.support import (
    LORA,
    WORDS,
    make_spec,
    make_tokenizer,
    notices,
    run,
    save_as,
    scoring_spec,
)
from trials import records
from trials.prediction.predictor import Predictor
from trials.scoring.per_example import per_example_stats
from trials.tasks import find_task
from trials.tasks.models.labels import kept_labels, labels_of
from trials.training import jobs
from trials.training.setup.components import built_in_components

CLASSIFIER, TAGGER = "BertForSequenceClassification", "BertForTokenClassification"
NAMES, TAGS = ["yes", "no", "maybe"], ["O", "I-x", "B-x"]
GENERIC = ["LABEL_0", "LABEL_1", "LABEL_2"]
STILL = ("training.learning_rate=1e-9", "training.max_steps=1")


def checkpoint(folder, architecture, names):
    return save_as(architecture, folder / "base", id2label=dict(enumerate(names)), initializer_range=1.0)


def own_answers(base, architecture):
    """Returns rows whose answers are the checkpoint's own, so it scores 1 until its labels are mixed up."""
    rows = [{"text": " ".join(pair), "tokens": pair} for pair in permutations(WORDS[:6], 2)]
    model = getattr(transformers, architecture).from_pretrained(base)
    inputs = make_tokenizer("bert")([row["text"] for row in rows], return_tensors="pt")
    with torch.no_grad():  # Centred logits make every label the answer to some row.
        model.classifier.bias -= model(**inputs).logits.flatten(0, -2).mean(0)
    model.save_pretrained(base)
    return [row | result for row, result in zip(rows, Predictor(base).predict(rows), strict=True)]


@pytest.mark.parametrize(
    ("known", "data", "kept"),
    [
        (NAMES, ["maybe", "no", "yes"], NAMES),
        (NAMES, ["maybe", "yes"], NAMES),
        (["POSITIVE", "NEGATIVE"], ["negative", "positive"], ["positive", "negative"]),
        (["a", "A"], ["A", "a"], ["a", "A"]),
        (["a", "b"], ["A", "a"], None),
        (["1", "0"], ["0", "1"], ["1", "0"]),
        (NAMES, ["0", "1", "2"], ["0", "1", "2"]),
        (GENERIC, ["2", "0", "1"], ["0", "1", "2"]),
        (GENERIC, ["1", "2", "3"], ["1", "2", "3"]),
        (GENERIC, ["0", "1"], None),
        (GENERIC, NAMES, NAMES),
        (NAMES, ["1", "2", "3"], None),
        (NAMES, [*NAMES, "never"], None),
    ],
)
def test_which_labels_a_checkpoint_knows(known, data, kept):
    assert kept_labels(transformers.BertConfig(id2label=dict(enumerate(known))), data) == kept


def test_names_may_be_in_label2id_alone():
    config = transformers.BertConfig(
        id2label=dict(enumerate(GENERIC)), label2id={"no": 1, "maybe": 2, "yes": 0}
    )
    assert kept_labels(config, sorted(NAMES)) == NAMES


def test_label2id_may_be_the_wrong_way_round():
    names = dict(enumerate(NAMES))
    config = transformers.BertConfig(id2label=names, label2id={str(at): name for at, name in names.items()})
    assert (kept_labels(config, sorted(NAMES)), kept_labels(config, ["a", "b", "c"])) == (NAMES, None)


@pytest.mark.parametrize(
    ("task", "architecture", "names", "is_subset"),
    [
        ("text-classification", CLASSIFIER, NAMES, False),
        ("text-classification", CLASSIFIER, NAMES, True),
        ("token-classification", TAGGER, TAGS, False),
    ],
)
def test_a_fine_tuned_checkpoint_keeps_its_order_and_its_score(
    tmp_path, task, architecture, names, is_subset
):
    base = checkpoint(tmp_path, architecture, names)
    rows = own_answers(base, architecture)
    rows = [row for row in rows if not (is_subset and row["label"] == rows[0]["label"])]
    spec = make_spec(tmp_path / "trial", task, base, *STILL, train=rows, validation=rows)
    assert spec.splits.labels != names and len(spec.splits.labels) == 3 - is_subset

    sent = run(jobs.train, spec)
    assert ("may predict labels that the data lacks" in notices(sent)) == is_subset
    assert "anew" not in notices(sent)
    progress = [each.metrics for each in sent if isinstance(each, records.Progress)]
    assert [each["eval_accuracy"] for each in progress if "eval_accuracy" in each] == [1]
    assert labels_of(transformers.AutoConfig.from_pretrained(spec.model_dir)) == names
    (tested,) = (each.metrics for each in run(jobs.test, spec) if isinstance(each, records.Tested))
    assert tested["accuracy"] == 1
    for name in ("accuracy", "loss"):
        statistics = per_example_stats(scoring_spec(spec, name))
        assert find_task(task).metrics[name].score(statistics) == pytest.approx(tested[name], rel=1e-4)


@pytest.mark.parametrize(
    ("architecture", "known", "data", "is_kept", "notice"),
    [
        (
            CLASSIFIER,
            NAMES,
            ["a", "b", "c"],
            False,
            "is for other labels (yes, no, maybe), so it is made anew",
        ),
        (CLASSIFIER, GENERIC, NAMES, True, "reads the data's label maybe as LABEL_0, no as LABEL_1"),
        (CLASSIFIER, NAMES, ["a", "b"], False, "is for other labels"),
        (TAGGER, TAGS, [0, 1, 2], False, "is for other labels (O, I-x, B-x)"),
        (
            "BertModel",
            GENERIC,
            [0, 1, 2],
            False,
            "made anew, as the base model has none that fit: classifier",
        ),
        (CLASSIFIER, NAMES, [0, 1, 2], True, "reads the data's label 0 as yes, 1 as no, 2 as maybe"),
    ],
)
def test_a_head_is_never_kept_under_other_labels_silently(
    tmp_path, architecture, known, data, is_kept, notice
):
    base, rows = checkpoint(tmp_path, architecture, known), [{"text": "w1", "label": each} for each in data]
    spec = make_spec(tmp_path / "trial", "text-classification", base, train=rows, validation=rows)
    parts = built_in_components(spec, for_test=False)
    before = getattr(transformers, architecture).from_pretrained(base).state_dict()
    head = parts.keywords["model"].classifier.weight
    assert head.equal(before.get("classifier.weight", torch.empty(0))) == is_kept
    (said,) = parts.notices
    assert notice in said


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["whole", "lora"])
@pytest.mark.parametrize("is_sorted", [False, True], ids=["own order", "sorted"])
def test_a_resumed_trial_keeps_the_order_of_its_checkpoint(tmp_path, monkeypatch, lora, is_sorted):
    """The first release sorted the labels of any base model, and checkpointed adapters without a config."""
    base = checkpoint(tmp_path, CLASSIFIER, NAMES)
    steps = ("training.max_steps=2", *lora)
    whole, stopped = (make_spec(tmp_path / name, "text-classification", base, *steps) for name in "ab")
    with monkeypatch.context() as patch:
        if is_sorted:
            patch.setattr("trials.tasks.models.pretrained.kept_labels", lambda config, labels: labels)
        run(jobs.train, whole)
        answers = iter([False])
        assert jobs.train(stopped, lambda record: None, lambda: next(answers, True)).outcome == "interrupted"
    if is_sorted and lora:
        folder = stopped.checkpoint_dirs[0]
        manifest = json.loads((folder / "manifest.json").read_text())
        (folder / "config.json").unlink()
        del manifest["files"]["config.json"]
        (folder / "manifest.json").write_text(json.dumps(manifest))

    assert "it goes on from its checkpoint at step 1" in notices(run(jobs.train, stopped))
    for name in ("config.json", "model.safetensors"):
        assert (stopped.model_dir / name).read_bytes() == (whole.model_dir / name).read_bytes()
    order = labels_of(transformers.AutoConfig.from_pretrained(stopped.model_dir))
    assert order == (sorted(NAMES) if is_sorted else NAMES)

"""Multi-label classification: its metrics, its threshold, and models whose labels are not the data's."""

import json
import shutil

import numpy
import pytest
import torch
import transformers
from sklearn.metrics import f1_score
from torch.nn import functional

from orchestrator.retraining.scoring import scoring_params
from tests.trials.tasks.support import (
    LORA,
    make_rows,
    make_spec,
    make_tokenizer,
    make_trainer,
    save_as,
    score_all,
    scores,
    scoring_spec,
)
from trials.errors import InputError
from trials.prediction.model_info import InferenceOptions
from trials.prediction.predictor import Predictor
from trials.scoring.per_example import per_example_stats
from trials.spec import Settings
from trials.tasks import find_task
from trials.tasks.metrics.losses import UNKNOWN_LABEL_LOSS
from trials.training.callbacks.best_model import save_best

TASK = "multi-label-classification"
AS_MULTI_LABEL = InferenceOptions(task=TASK)


def checkpoint(folder, names, problem_type="multi_label_classification"):
    config = {"id2label": dict(enumerate(names)), "problem_type": problem_type, "initializer_range": 1.0}
    return save_as("BertForSequenceClassification", folder, **config)


def as_table(label_lists, names):
    return numpy.array([[name in labels for name in names] for labels in label_lists])


@pytest.mark.parametrize("seed", range(20))
def test_the_f1_scores_of_any_resample_are_scikit_learns(seed):
    rng = numpy.random.default_rng(seed)
    true, predicted = rng.random((2, 12, 7)) < rng.random(7) ** 3
    ids = [[numpy.flatnonzero(row).tolist() for row in table] for table in (true, predicted)]
    rows = rng.integers(12, size=12)
    for average in ("micro", "macro"):
        metric = find_task(TASK).metrics[f"{average}_f1"]
        expected = f1_score(true[rows], predicted[rows], average=average, zero_division=numpy.nan)
        assert metric.score(metric.statistics(*ids)[rows]) == pytest.approx(expected)


def test_rows_with_no_label_at_all_score_zero():
    assert score_all(TASK, [[], []], [[], []]) == {"micro_f1": 0, "macro_f1": 0}


def test_the_winner_predicts_by_its_threshold_with_the_pipelines_scores(spec_for):
    spec, rows = spec_for(TASK, "data.threshold=0.4"), make_rows(TASK, 21, 1)
    trainer = make_trainer(spec)
    validated = scores(trainer, TASK)
    save_best(trainer, spec, 0.0)
    results = list(Predictor(spec.model_dir).predict(rows))
    pipe = transformers.pipeline("text-classification", str(spec.model_dir), top_k=None, truncation=True)
    pairs = [{"text": row["text"], "text_pair": row["text_pair"]} for row in rows]

    for result, ranked in zip(results[1:], pipe(pairs[1:]), strict=True):  # It drops an empty second text.
        assert result["scores"] == pytest.approx({each["label"]: each["score"] for each in ranked}, abs=1e-5)
        assert result["labels"] == [each["label"] for each in ranked if each["score"] >= 0.4]
    found = [score for result in results for score in result["scores"].values()]
    assert any(0.4 < score < 0.5 for score in found)
    tables = (as_table([each["labels"] for each in side], spec.splits.labels) for side in (rows, results))
    assert validated["micro_f1"] == pytest.approx(f1_score(*tables, average="micro"))
    assert scoring_params(TASK, {"winner": spec.model_dir})["winner"]["data.threshold"] == 0.4


def test_retrain_matches_an_older_models_labels_by_name(tmp_path, spec_for):
    spec, rows, names = spec_for(TASK), make_rows(TASK, 21, 1), ["third", "retired", "even", "fourth"]
    shutil.copytree(checkpoint(tmp_path / "old", names[:3]), spec.model_dir)
    (spec.model_dir / "score.json").write_text(json.dumps({"task": TASK, "data": {"max_length": 12}}))
    true = as_table([row["labels"] for row in rows], names)
    predicted = as_table([each["labels"] for each in Predictor(spec.model_dir).predict(rows)], names)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(spec.model_dir)
    texts = [(row["text"], row["text_pair"]) for row in rows]
    inputs = make_tokenizer("bert")(texts, padding=True, truncation=True, max_length=12, return_tensors="pt")
    targets = torch.tensor(true[:, :3]).float()
    known = functional.binary_cross_entropy_with_logits(model(**inputs).logits, targets).item()

    expected = {
        "micro_f1": f1_score(true, predicted, average="micro"),
        "macro_f1": f1_score(true, predicted, average="macro", zero_division=numpy.nan),
        "loss": known + true[:, 3].mean() * UNKNOWN_LABEL_LOSS / 3,
    }
    assert true[:, 3].any() and 0 < expected["micro_f1"] < 1
    for name, metric in find_task(TASK).metrics.items():
        found = metric.score(per_example_stats(scoring_spec(spec, name)))
        assert found == pytest.approx(expected[name], rel=1e-4), name


@pytest.mark.parametrize(
    ("names", "is_kept"), [(["third", "other", "even", "fourth"], True), (["a", "b", "c"], False)]
)
def test_a_head_is_kept_if_it_knows_the_labels(tmp_path, names, is_kept):
    base = checkpoint(tmp_path / "base", names)
    spec = make_spec(tmp_path / "trial", TASK, base, LORA)
    trainer = make_trainer(spec)
    outputs = list(trainer.model.config.id2label.values())
    assert outputs == (names if is_kept else spec.splits.labels)
    targets = [row["labels"] for row in trainer.eval_dataset]
    assert targets == as_table([row["labels"] for row in make_rows(TASK, 21, 1)], outputs).tolist()
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(base).classifier.weight
    assert trainer.model.classifier.weight.equal(saved) == is_kept


def test_labels_as_many_as_a_batchs_tokens_are_not_trimmed_with_them(spec_for):
    rows = [row | {"labels": [f"l{at % 12}"]} for at, row in enumerate(make_rows(TASK, 39, 0))]
    spec = spec_for(TASK, "training.max_steps=3", train=rows, validation=rows)
    ample, squeezed = make_trainer(spec), make_trainer(spec, max_rows=5)
    ample.train(), squeezed.train()
    assert len(spec.splits.labels) == spec.settings["data.max_length"] and squeezed.exactness == "exact"
    assert scores(squeezed, TASK) == pytest.approx(scores(ample, TASK), rel=1e-5)


def test_a_foreign_checkpoint_gives_all_its_labels_on_request(tmp_path):
    folder, rows = checkpoint(tmp_path / "multi", ["a", "b", "c"]), [{"text": "w1 w2"}]
    (best,), (every,) = Predictor(folder).predict(rows), Predictor(folder, AS_MULTI_LABEL).predict(rows)
    assert best["score"] == every["scores"][best["label"]] == max(every["scores"].values())
    with pytest.raises(InputError, match="trained for single_label_classification"):
        Predictor(checkpoint(tmp_path / "one", ["a", "b"], "single_label_classification"), AS_MULTI_LABEL)


def test_label_smoothing_is_refused():
    with pytest.raises(InputError, match=r"training\.label_smoothing_factor"):
        find_task(TASK).check_settings(Settings({"training": {"label_smoothing_factor": 0.1}}))

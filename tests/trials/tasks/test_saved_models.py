"""A saved model of every task, scored example by example and served through MLflow."""

import json
import math
from dataclasses import replace
from functools import cache

import numpy
import pandas
import pytest

from orchestrator.tracking.models.packaging import DoesNotLoad, package, smoke_test
from tests.trials.tasks.support import MODEL_OF, make_rows, make_spec
from trials import records
from trials.data.loading import open_split
from trials.errors import InputError
from trials.prediction.serving import Served
from trials.scoring.aggregate import aggregate_metric
from trials.scoring.losses import UNKNOWN_LABEL_LOSS
from trials.scoring.per_example import per_example_stats
from trials.spec import Settings
from trials.tasks import TASK_NAMES, find_task
from trials.training import jobs


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    @cache
    def trained(task):
        base = model_folder(MODEL_OF.get(task, "bert"))
        spec = make_spec(tmp_path_factory.mktemp("trial"), task, base, "training.max_steps=20")
        assert jobs.train(spec, id).outcome == "completed"
        return spec

    return trained


def scoring(spec, metric, **changes):
    settings = Settings({**spec.settings, "model": spec.settings["model"] | {"name": str(spec.model_dir)}})
    return replace(spec, settings=settings, metric=metric, **changes)


@pytest.mark.parametrize("task", TASK_NAMES)
def test_evidence_gives_every_metric_as_the_trainer_does(trained, task):
    spec, sent = trained(task), []
    jobs.test(spec, sent.append)
    (expected,) = (each.metrics for each in sent if isinstance(each, records.Tested))
    for metric in find_task(task).metrics:
        evidence = per_example_stats(scoring(spec, metric))
        assert len(evidence) == spec.splits.rows["test"]
        assert aggregate_metric(task, metric, evidence) == pytest.approx(expected[metric], rel=1e-4), metric


def test_a_model_is_scored_by_name_on_a_label_set_that_has_changed(trained, tmp_path, model_folder):
    task = "text-classification"
    old, rows = trained(task), make_rows(task, 21, 1)
    renamed = [row | {"label": "abstain" if row["label"] == "maybe" else row["label"]} for row in rows]
    renamed[0]["label"], rows[0]["label"] = "a new one", "a new one"
    new = make_spec(tmp_path, task, model_folder("bert"), train=renamed, validation=renamed).splits
    assert new.labels.index("no") != old.splits.labels.index("no")

    answers = Served(str(old.model_dir)).predict(rows)["label"]
    evidence = per_example_stats(scoring(old, "accuracy", splits=new))
    right = [answer == row["label"] for answer, row in zip(answers, renamed, strict=True)]
    assert (evidence[:, 0] == evidence[:, 1]).tolist() == right and any(right)

    losses, before = (
        per_example_stats(scoring(old, "loss", splits=each))[:, 0] for each in (new, old.splits)
    )
    is_known = numpy.array([new.labels[row["label"]] in ("no", "yes") for row in open_split(new, "test")])
    assert losses[is_known] == pytest.approx(before[is_known], rel=1e-5)
    assert losses[~is_known] == pytest.approx(UNKNOWN_LABEL_LOSS)


@pytest.mark.parametrize("task", TASK_NAMES)
def test_mlflow_loads_it_and_answers_texts_and_data_frames(trained, task, tmp_path):
    import mlflow.pyfunc

    package(trained(task).model_dir, tmp_path / "packaged")
    smoke_test(tmp_path / "packaged")
    model, texts = mlflow.pyfunc.load_model(str(tmp_path / "packaged")), ["w1 w2 w3s", "w4"]
    column = {"tokens": [text.split() for text in texts]} if task.startswith("token") else {"text": texts}
    answer = model.predict(texts)
    assert len(answer) == 2 and "error" not in answer
    for given in (pandas.DataFrame(column | {"id": [7, 8]}), column, numpy.array(texts)):
        assert model.predict(given).equals(answer)
    json.dumps(answer.to_dict("records"), allow_nan=False)


def test_pairs_are_served_in_any_form_and_a_wrong_column_is_named(trained):
    served = Served(str(trained("text-classification").model_dir))
    answer = served.predict([{"text": "w1 w2", "text_pair": "w3"}])
    for given in (
        [["w1 w2", "w3"]],
        pandas.DataFrame([["w1 w2", "w3"]]),
        {"Text ": "w1 w2", "text_pair": "w3"},
    ):
        assert served.predict(given).equals(answer)
    assert not math.isclose(served.predict("w1 w2")["score"][0], answer["score"][0])
    with pytest.raises(InputError, match=r"no column 'text', only \['body', 'id'\]"):
        served.predict(pandas.DataFrame({"body": ["w1"], "id": [1]}))


def test_a_package_without_its_weights_does_not_load(trained, tmp_path):
    package(trained("text-regression").model_dir, tmp_path / "packaged")
    next(tmp_path.rglob("model.safetensors")).unlink()
    with pytest.raises(DoesNotLoad, match="cannot be loaded"):
        smoke_test(tmp_path / "packaged")

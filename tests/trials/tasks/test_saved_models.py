"""A saved model is scored on labels that have changed, and is served from any form of input."""

import math

import numpy
import pandas
import pytest

from orchestrator.tracking.models.packaging import DoesNotLoad, package, smoke_test
from tests.trials.tasks.support import make_rows, make_spec, scoring_spec
from trials.data.loading import open_split
from trials.errors import InputError
from trials.prediction.serving import Served
from trials.scoring.per_example import per_example_stats
from trials.tasks.metrics.losses import UNKNOWN_LABEL_LOSS


def test_a_model_is_scored_by_name_on_a_label_set_that_has_changed(trained, tmp_path, model_folder):
    task = "text-classification"
    old, rows = trained(task).spec, make_rows(task, 21, 1)
    renamed = [row | {"label": "abstain" if row["label"] == "maybe" else row["label"]} for row in rows]
    renamed[0]["label"], rows[0]["label"] = "a new one", "a new one"
    new = make_spec(tmp_path, task, model_folder("bert"), train=renamed, validation=renamed).splits
    assert new.labels.index("no") != old.splits.labels.index("no")

    answers = Served(str(old.model_dir)).predict(rows)["label"]
    statistics = per_example_stats(scoring_spec(old, "accuracy", splits=new))
    right = [answer == row["label"] for answer, row in zip(answers, renamed, strict=True)]
    assert statistics.tolist() == right and any(right)

    losses, before = (
        per_example_stats(scoring_spec(old, "loss", splits=each))[:, 0] for each in (new, old.splits)
    )
    is_known = numpy.array([new.labels[row["label"]] in ("no", "yes") for row in open_split(new, "test")])
    assert losses[is_known] == pytest.approx(before[is_known], rel=1e-5)
    assert losses[~is_known] == pytest.approx(UNKNOWN_LABEL_LOSS)


def test_pairs_are_served_in_any_form_and_a_wrong_column_is_named(trained):
    served = Served(str(trained("text-classification").spec.model_dir))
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


def test_a_mapping_with_one_list_of_words_is_one_sentence(trained):
    served = Served(str(trained("token-classification").spec.model_dir))
    assert served.predict({"tokens": ["w1", "w2"]}).equals(served.predict("w1 w2"))


def test_a_package_without_its_weights_does_not_load(trained, tmp_path):
    package(trained("text-regression").spec.model_dir, tmp_path / "packaged")
    next(tmp_path.rglob("model.safetensors")).unlink()
    with pytest.raises(DoesNotLoad, match="cannot be loaded"):
        smoke_test(tmp_path / "packaged")

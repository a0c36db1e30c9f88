"""What a trial records of its model's size and speed, for the report's Pareto fronts."""

import time

import pytest
import transformers

from tests.trials.tasks.support import LORA
from tests.trials.training.support import Pairs, make_rows, parts, run
from trials.records import Started

PASS_SECONDS, METRIC_SECONDS = 0.05, 1


class Slow(Pairs):
    def forward(self, x1, x2, labels=None):
        time.sleep(0 if self.training else PASS_SECONDS)
        return super().forward(x1, x2, labels)


def test_inference_is_timed_over_all_sets_and_without_the_metrics(trial):
    def build(settings):
        sets = {"near": make_rows(4), "far": make_rows(6, seed=2)}

        def slow_for_one_set(prediction):
            time.sleep(METRIC_SECONDS * (len(prediction.label_ids) == 4))
            return {}

        return parts(Slow(), eval_dataset=sets, compute_metrics=slow_for_one_set)

    ran = trial(build, {"num_train_epochs": 1}, metric="far_loss")
    (ms,) = ran.series("inference_ms_per_example")
    assert 2 * PASS_SECONDS <= ms / 1000 * (4 + 6) < METRIC_SECONDS


@pytest.mark.parametrize("overrides", [[], [LORA]])
def test_the_size_is_that_of_the_saved_model(classifier, overrides):
    ran = run(classifier("training.max_steps=1", *overrides))
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(ran.spec.model_dir)
    assert ran.of(Started)[0].facts["model_parameters"] == str(saved.num_parameters())

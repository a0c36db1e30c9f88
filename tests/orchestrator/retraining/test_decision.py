import math

import numpy
import pytest

from orchestrator.config.schema.sections import RetrainConfig
from orchestrator.retraining.decision import Comparison, compare, decide
from trials.tasks import find_task


def found(challenger, champion=None, margin=0.005, sign=1):
    if champion is None:
        return Comparison("accuracy", 1000, challenger)
    gain = sign * (challenger - champion)
    return Comparison("accuracy", 1000, challenger, champion, gain, gain - margin, gain + margin)


@pytest.mark.parametrize(
    ("rules", "comparison", "is_promoted", "said"),
    [
        ({}, found(0.2), True, "no champion yet"),
        ({}, found(math.nan), False, "nan"),
        ({"floor": 0.5}, found(0.2), False, "floor of 0.5"),
        ({"floor": 0.5}, found(0.45, 0.1), False, "floor of 0.5"),
        ({"floor": 0.5}, found(0.5), True, "0.5"),
        ({}, found(0.9, 0.9), False, "a tie"),
        ({}, found(0.89, 0.9), False, "-0.01"),
        ({}, found(0.9, math.nan), False, "nan"),
        ({"min_improvement": 0.03}, found(0.94, 0.91), True, "+0.03"),
        ({"min_improvement": 0.03}, found(0.939, 0.91), False, "short of the 0.03"),
        ({"min_improvement": -0.02}, found(0.89, 0.9), True, "-0.01"),
        ({}, found(0.901, 0.9), True, "95% interval -0.004 to +0.006"),
        ({"require_significance": True}, found(0.901, 0.9), False, "not above 0"),
        ({"require_significance": True}, found(0.91, 0.9), True, "+0.005"),
        ({"require_significance": True, "min_improvement": -0.02}, found(0.9, 0.9), True, "+0"),
    ],
)
def test_rules(rules, comparison, is_promoted, said):
    verdict, reason = decide(RetrainConfig(**rules), "maximize", comparison)
    assert verdict == is_promoted and said in reason


def test_for_a_loss_lower_is_better_and_the_floor_is_a_ceiling():
    low, high = numpy.full(50, 1.0), numpy.full(50, 1.5)
    comparison = compare("loss", "minimize", numpy.mean, low, high, 0.95)
    assert (comparison.gain, comparison.gain_low) == (0.5, 0.5)
    assert decide(RetrainConfig(floor=1.2), "minimize", comparison)[0]
    assert not decide(RetrainConfig(floor=0.8), "minimize", comparison)[0]


@pytest.mark.parametrize("seed", range(3))
def test_the_interval_is_that_of_the_paired_differences(seed):
    rng = numpy.random.default_rng(seed)
    champion = rng.normal(0, 5, 800)
    differences = rng.normal(0.1, 0.5, 800)
    comparison = compare("x", "maximize", numpy.mean, champion + differences, champion, 0.9)
    half = 1.645 * differences.std() / math.sqrt(800)
    assert comparison.gain == pytest.approx(differences.mean())
    assert comparison.gain_low == pytest.approx(differences.mean() - half, abs=half / 8)
    assert comparison.gain_high == pytest.approx(differences.mean() + half, abs=half / 8)


def test_a_retired_label_that_is_predicted_counts_as_a_class_in_macro_f1():
    pairs = numpy.array([[0, 0]] * 99 + [[1, 1]] * 100 + [[0, 2]])
    macro_f1 = find_task("text-classification").metrics["macro_f1"]
    assert macro_f1.score(pairs) == pytest.approx((198 / 199 + 1 + 0) / 3)

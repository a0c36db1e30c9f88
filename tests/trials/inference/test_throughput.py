import math
import random
from collections import Counter

import pytest

from trials.inference.throughput import ThroughputTuner


@pytest.mark.parametrize(("fastest", "most", "wanted"), [(1, 9999, 1), (64, 9999, 64), (512, 20, 20)])
def test_the_tuner_finds_the_fastest_size_in_spite_of_noise(fastest, most, wanted):
    tuner, rng, sizes = ThroughputTuner(), random.Random(0), Counter()
    for _ in range(100):
        size = tuner.size(8, most)
        rows = min(size, most)
        seconds_per_row = (1 + 0.2 * abs(math.log2(rows / fastest))) * rng.choice([1, 1, 1, 3])
        tuner.record(8, size, rows, rows * 16, rows * seconds_per_row)
        sizes[rows] += 1
    assert sizes[wanted] > 60

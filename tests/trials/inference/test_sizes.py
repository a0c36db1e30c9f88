import math
import random
from collections import Counter

import pytest

from trials.inference.throughput import ThroughputTuner
from trials.inference.token_budget import TokenBudget


def run_passes(budget, room, count):
    """The rows of each pass, negative if it failed."""
    passes = []
    for _ in range(count):
        rows = min(budget.rows_at(10), 1000)
        (budget.worked if rows <= room else budget.failed)(rows, 10)
        passes.append(rows if rows <= room else -rows)
    return passes


@pytest.mark.parametrize("room", [1, 7, 20, 333])
def test_the_budget_comes_close_to_what_fits_in_few_failures(room):
    passes = run_passes(TokenBudget(), room, 40)
    assert 0.75 * room <= passes[-1] <= room
    assert sum(rows < 0 for rows in passes) <= math.log2(1000 / room) + 3


def test_a_passing_shortage_is_forgotten_and_a_lasting_one_costs_little():
    budget = TokenBudget()
    run_passes(budget, 5, 20)
    assert run_passes(budget, 1000, 3000)[-1] == 1000
    assert sum(rows < 0 for rows in run_passes(TokenBudget(), 20, 5000)) < 50


@pytest.mark.parametrize(("fastest", "most", "wanted"), [(1, 9999, 1), (64, 9999, 64), (512, 20, 20)])
def test_the_pace_finds_the_fastest_size_in_spite_of_noise(fastest, most, wanted):
    pace, draw, sizes = ThroughputTuner(), random.Random(0), Counter()
    for _ in range(100):
        size = pace.size(8, most)
        rows = min(size, most)
        seconds_per_row = (1 + 0.2 * abs(math.log2(rows / fastest))) * draw.choice([1, 1, 1, 3])
        pace.record(8, size, rows, rows * 16, rows * seconds_per_row)
        sizes[rows] += 1
    assert sizes[wanted] > 60

import math

import pytest

from trials.inference.token_budget import TokenBudget


def run_sizes(budget, most, count):
    """Returns the rows of each micro-batch, negative if it failed."""
    sizes = []
    for _ in range(count):
        rows = min(budget.rows_at(10), 1000)
        (budget.worked if rows <= most else budget.failed)(rows, 10)
        sizes.append(rows if rows <= most else -rows)
    return sizes


@pytest.mark.parametrize("most", [1, 7, 20, 333])
def test_the_budget_comes_close_to_what_fits_in_few_failures(most):
    sizes = run_sizes(TokenBudget(), most, 40)
    assert 0.75 * most <= sizes[-1] <= most
    assert sum(rows < 0 for rows in sizes) <= math.log2(1000 / most) + 3


def test_a_transient_oom_is_forgotten_and_a_lasting_one_costs_little():
    budget = TokenBudget()
    run_sizes(budget, 5, 20)
    assert run_sizes(budget, 1000, 3000)[-1] == 1000
    assert sum(rows < 0 for rows in run_sizes(TokenBudget(), 20, 5000)) < 50

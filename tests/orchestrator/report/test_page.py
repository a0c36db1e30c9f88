"""What the report holds, read from its source. `test_browser` sees it drawn."""

import math
import random

import pytest

from orchestrator.ledger.events import Reported, TrialCreated, TrialEnded
from orchestrator.report.page.charts.importance import importance_chart, importances
from orchestrator.report.page.history import read_histories
from tests.orchestrator.report.support import (
    by_name,
    figures_of,
    measured,
    page_of,
    points,
    sweep_with_markup,
)
from tests.orchestrator.support import Play, collapse, configured, progress, training
from trials.records import Ended, Evaluated, Started


def test_the_charts_hold_the_ledgers_numbers(tmp_path):
    figures = figures_of(page_of(sweep_with_markup(tmp_path)))
    assert points(by_name(figures["scores"])["001"]) == [(100, 0.1), (200, 0.892)]
    assert points(by_name(figures["losses"])["001"]) == [(100, 1), (200, 0.5)]
    settled = by_name(figures["settled"])
    assert points(settled["completed"]) == [(8, 8), (32, 8), (128, 8)]
    assert points(settled["collapsed"]) == [(8, 2), (32, 2), (128, 2)]
    assert points(by_name(figures["speed"])["completed"]) == [(8, 80), (32, 320), (128, 1280)]
    assert points(by_name(figures["memory"])["completed"]) == [(8, 52), (32, 52), (128, 52)]
    assert [figures[name]["layout"]["shapes"][0]["y0"] for name in ("settled", "memory")] == [4, 80]


def test_a_curve_drops_what_a_restart_repeated_and_what_a_shrink_gave_up(tmp_path):
    def start(batch_size, *losses):
        return [Started(batch_size, 0, {}), *(progress(seen, train_loss=loss) for seen, loss in losses)]

    records = [*start(64, (50, 9)), *start(16, (100, 3), (200, 2), (300, 1)), *start(16, (200, 2.5))]
    play = Play(configured(tmp_path, {})).run(lambda trial: [*records, Ended("completed")])
    history = read_histories(play.folder.ledger)["001"]
    assert (history.requested_batch_size, history.losses) == (64, [(100, 3), (200, 2.5)])


def test_values_that_are_not_finite_leave_gaps(tmp_path):
    odd = {"train_loss": math.nan, "examples_per_second": math.inf, "peak_memory_mb": math.nan}
    records = [*training([0.5])[:-1], progress(200, **odd), Evaluated(math.inf, 200, True, 0.5)]
    play = Play(configured(tmp_path, {})).run(lambda trial: [*records, Ended("completed")])
    figures = figures_of(page_of(play))
    assert points(by_name(figures["scores"])["001"]) == [(100, 0.5), (200, None)]
    assert set(figures) == {"scores", "settled"}


def test_a_sweep_without_a_winner_says_why(tmp_path):
    nothing_fits = [Started(10, 0, {}), progress(0, settled=0), Ended("collapsed", "half a \ud83d")]
    play = Play(configured(tmp_path, {"x": [0, 1]}))
    assert "No trial has finished with a score so far" in page_of(play)
    page = page_of(play.run(lambda trial: collapse() if trial.params["x"] else nothing_fits))
    assert "No trial gave a usable model" in page and 'id="reproduce"' not in page
    assert page.count("No trial has ended with a score.") == 2
    assert b"only 2 rows fit. Raise the limit" in page.encode()
    settled = figures_of(page)["settled"]
    ticks = dict(zip(*(settled["layout"]["yaxis"][key] for key in ("tickvals", "ticktext")), strict=True))
    assert [ticks[size] for size in settled["data"][0]["y"]] == ["0", "2"]


def test_the_winners_caveats_and_the_mean_over_seeds_are_shown(tmp_path):
    play = Play(configured(tmp_path, {"x": [1, 2, 3]}, search={"finalists": 2, "finalist_seeds": 2}))
    page = page_of(play.run(lambda trial: training([trial.params["x"] / (20 if trial.repeat_of else 10)])))
    assert "Mean of 2 seeds</dt><dd>0.225" in page
    assert "x is at the upper edge of its range" in page and "within the noise between seeds" in page


@pytest.mark.parametrize("goal", ["maximize", "minimize"])
def test_importance_finds_the_key_that_matters(tmp_path, goal):
    parameters = {
        "idle": {"min": 0.0, "max": 1.0},
        "shape": [[1, 2], {"a": 1}, None],
        "rate": {"min": 1e-5, "max": 1e-1, "log": True},
        "depth": {"min": 1, "max": 9, "when": {"shape": [[1, 2]]}},
    }
    search, metric = {"method": "random", "max_trials": 40}, {"name": "quality", "goal": goal}
    play = Play(configured(tmp_path, parameters, search=search, metric=metric, scheduler="none"))
    play.run(lambda trial: training([math.log(trial.params["rate"])]))
    shares = importances(play.state, play.state.ranking())
    assert set(shares) == set(parameters) and shares["rate"] > 0.5


@pytest.mark.parametrize(
    ("parameters", "spread", "words"),
    [
        ({"x": [1, 2, 3], "y": [1, 2]}, 1, "Too few trials to say. It takes 8"),
        ({"x": list(range(9)), "y": [1]}, 1, "Fewer than two parameters vary"),
        ({"x": [1, 2, 3], "y": [1, 2, 3]}, 0, "Most trials have the same score"),
    ],
)
def test_importance_is_not_made_up(tmp_path, parameters, spread, words):
    play = Play(configured(tmp_path, parameters)).run(lambda trial: training([spread * trial.params["x"]]))
    chart = importance_chart(play.state)
    assert chart.figure is None and words in chart.caption


def test_two_thousand_trials_are_all_ranked_in_a_page_of_bounded_size(tmp_path):
    play, rng = Play(configured(tmp_path, {"x": list(range(50)), "y": list(range(40))})), random.Random(0)
    for number in range(2000):  # straight into the ledger, as the controller would be the slower part
        trial, params = f"{number + 1:03}", {"x": number // 40, "y": number % 40}
        play.ledger.append(TrialCreated(trial, params, {"training": {}}, None))
        for record in measured([rng.random() for _ in range(3)])[:-1]:
            play.ledger.append(Reported(trial, record))
        play.ledger.append(TrialEnded(trial, "completed", None))
    page = page_of(play)
    assert page.count('class="badge completed"') == 2000
    assert "Of the 1,995 other trials, 200 are drawn" in page and "and 300 from all other ranks" in page
    assert len(page) - len(page_of(Play(configured(tmp_path, {})))) < 2_500_000

"""Several sweeps in one report. `test_browser` sees it drawn."""

import pytest

from orchestrator.report.page import comparison
from orchestrator.report.page.document import comparison_html
from tests.orchestrator.report.support import figures_of, history_of, stored_sweep
from tests.orchestrator.support import Play, collapse, configured, training
from trials.records import DeviceUsed


def swept(folder, values, inputs=None, **config):
    play = Play(configured(folder, {"x": values}, **config), inputs=inputs)
    return play.run(lambda trial: [DeviceUsed(1800), *training([trial.params["x"]])])


def test_the_results_and_what_differs_stand_side_by_side(tmp_path):
    first = swept(tmp_path, [0.1, 0.2], {"git commit": "a"}, training={"batch_size": 8})
    second = swept(tmp_path, [0.3, 0.4], {"git commit": "b"}, search={"finalists": 1, "finalist_seeds": 2})
    sweeps = [history_of(first, "A"), history_of(second, "B")]
    results = comparison.results(sweeps)
    del results["running time"]
    assert list(results.items()) == [
        ("status", ["completed", "completed"]),
        ("trials", ["2 completed", "2 completed, and 1 seed rerun"]),
        ("winner", ["trial 002", "trial 002"]),
        ("validation quality", ["0.2", "0.4"]),
        ("quality over seeds", ["-", "0.4 ± 0 (2 seeds)"]),
        ("test quality", ["0.5", "0.5"]),
        ("device-hours", ["1", "1.5"]),
    ]
    assert comparison.differences(sweeps) == {
        "training.batch_size": ["8", "not set"],
        "search.finalists": ["0", "1"],
        "search.finalist_seeds": ["3", "2"],
        "parameters.x": ['{"values": [0.1, 0.2]}', '{"values": [0.3, 0.4]}'],
        "input: git commit": ["a", "b"],
    }
    assert comparison.verdict(sweeps) == "B has the best validation quality, 0.2 ahead of A."
    cost = figures_of(comparison_html([first.folder, second.folder]))["cost-1"]["data"]
    assert [(each["x"], each["y"]) for each in cost] == [
        ([0.5, 1, 1], [0.1, 0.2, 0.2]),
        ([0.5, 1, 1.5], [0.3, 0.4, 0.4]),
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"metric": {"name": "quality", "goal": "maximize"}}, "not comparable: the metric differs"),
        ({"inputs": {"data": "2", "code": "1"}}, "the data differs"),
        ({"inputs": {"data": "1", "code": "2"}}, "the code that computes them differs"),
        ({"model": {"name": "other/model"}}, "depends on the tokenizer"),
    ],
)
def test_no_sweep_is_called_best_where_scores_do_not_compare(tmp_path, change, words):
    usual = {"metric": "loss", "inputs": {"data": "1", "code": "1"}, "model": {"name": "some/model"}}
    plays = [swept(tmp_path, [0.1], **usual), swept(tmp_path, [0.2], **usual | change)]
    sweeps = list(map(history_of, plays, "AB"))
    (obstacle,) = comparison.obstacles(sweeps)
    assert words in obstacle and "(A against B)" in obstacle and comparison.verdict(sweeps) is None
    charts = {chart.id: chart for row in comparison.overlaid_charts(sweeps) for chart in row}
    shared = [len(chart.figure["data"]) for name, chart in charts.items() if "cost" in name]
    assert shared == ([1, 1] if "metric" in change else [2])
    assert not charts.keys() & {"inference", "size"}


@pytest.mark.parametrize(("task", "compares"), [("text-classification", True), ("seq2seq", False)])
def test_the_losses_of_two_models_compare_unless_they_predict_tokens(tmp_path, task, compares):
    (tmp_path / "train.csv").touch()
    usual = {"task": task, "metric": "loss", "data": {"files": "train.csv"}}
    plays = (Play(configured(tmp_path, {}, model=name, **usual)) for name in ("some/model", "other/model"))
    sweeps = [history_of(play.run(lambda trial: training([0.5])), play.folder.id) for play in plays]
    assert (comparison.obstacles(sweeps) == []) == compares


def test_a_tie_names_all_its_sweeps_and_an_unfinished_one_has_no_winner_yet(tmp_path):
    sweeps = [history_of(swept(tmp_path, [0.1 if name == "B" else 0.2]), name) for name in "ABCD"]
    sweeps[-1].state.status = "interrupted"
    assert comparison.verdict(sweeps) == "A, C and D tie for the best validation quality so far."
    assert comparison.results(sweeps)["winner"][-2:] == ["trial 001", "trial 001 so far"]


def test_a_sweep_of_the_first_release_and_one_without_a_winner_open(tmp_path):
    empty = Play(configured(tmp_path, {})).run(lambda trial: collapse())
    page = comparison_html([stored_sweep(tmp_path, "banking")[1], empty.folder])
    assert "banking/20261225-161530 was run by an earlier release" in page and "No sweep has a winner" in page
    assert "<td>search.reuse</td>" not in page

"""The charts of the score against the parameters, the cost, the inference time and the size."""

import pytest

from orchestrator.ledger.events import Reported, TrialCreated, TrialEnded, TrialReset
from orchestrator.report.page.charts.tradeoffs import pareto_front, tradeoff_charts
from orchestrator.report.page.document import report_html
from tests.orchestrator.report.support import (
    by_name,
    figures_of,
    history_of,
    measured,
    page_of,
    points,
    stored_sweep,
)
from tests.orchestrator.support import Play, configured
from trials.records import Ended

# A model's millions of parameters, its milliseconds for an example, and its score.
MODELS = {"tiny": (4, 1.0, 0.6), "slow": (10, 9.0, 0.7), "poor": (50, 5.0, 0.5), "large": (60, 6.0, 0.9)}


def test_each_mark_says_how_its_trial_ended(tmp_path):
    rate = {"min": 1e-3, "max": 1.0, "log": True}
    search = {
        "method": "random",
        "max_trials": 3,
        "start_with": [{"rate": each} for each in (0.01, 0.1, 1.0)],
    }
    parameters = {"rate": rate, "decay": {"from": "rate", "times": 2}}
    play = Play(configured(tmp_path, parameters, search=search, scheduler="none"))
    ends = {0.01: "stopped_early", 0.1: "completed", 1.0: "diverged"}
    play.run(lambda trial: [*measured([trial.params["rate"] * 2])[:-1], Ended(ends[trial.params["rate"]])])
    page = page_of(play)
    figures = figures_of(page)
    traces = by_name(figures["parameter-1"])
    assert {name: (points(each), each.get("yaxis")) for name, each in traces.items()} == {
        "completed": ([(0.1, 0.2)], None),
        "stopped early": ([(0.01, 0.02)], None),
        "diverged": ([(1, 0)], "y2"),
        "winner": ([(0.1, 0.2)], None),
    }
    assert figures["parameter-1"]["layout"]["xaxis"]["type"] == "log" and "parameter-2" not in figures
    assert "its score is not final" in page and "Linked to it: decay." in page


def test_a_conditional_key_is_drawn_for_the_trials_that_had_it(tmp_path):
    parameters = {"kind": ["flat", None, [1]], "depth": {"values": [8, 2], "when": {"kind": "flat"}}}
    page = page_of(Play(configured(tmp_path, parameters)).run(lambda trial: measured([int(trial.id) / 10])))
    kind, depth = (figures_of(page)[f"parameter-{count}"] for count in (1, 2))
    assert [each["layout"]["xaxis"]["ticktext"] for each in (kind, depth)] == [
        ["flat", "null", "[1]"],
        ["2", "8"],
    ]
    assert points(by_name(depth)["completed"]) == [(0, 0.2), (1, 0.1)]
    assert "Trials that did not sweep it are left out: 2." in page


@pytest.mark.parametrize(("goal", "sign"), [("maximize", 1), ("minimize", -1)])
def test_the_fronts_hold_the_models_that_nothing_beats_on_both_counts(tmp_path, goal, sign):
    parameters = {"model.name": list(MODELS), "training.learning_rate": [0.1, 0.2]}
    play = Play(configured(tmp_path, parameters, metric={"name": "quality", "goal": goal}))

    def records_of(trial):
        (size, ms, score), is_second = MODELS[trial.params["model.name"]], int(trial.id) % 2 == 0
        return measured(
            [sign * (score - is_second / 100)], millions=size, ms=ms * (0.9 if is_second else 1.1)
        )

    figures = figures_of(page_of(play.run(records_of)))
    time, size = (by_name(figures[name])["Pareto front"] for name in ("inference", "size"))
    assert (time["text"], time["x"]) == (["001", "007"], pytest.approx([1, 6]))
    assert points(size) == [(4, sign * 0.6), (10, sign * 0.7), (60, sign * 0.9)]


def test_a_gain_in_speed_within_the_noise_is_no_step_of_the_front():
    losses_and_costs = [(3, 5.0), (1, 10.0), (2, 9.0), (3, 6.0)]
    assert [pareto_front(losses_and_costs, noise) for noise in (1, 1.2)] == [[1, 2, 0], [1, 0]]


def test_one_model_has_a_front_of_one_trial_and_times_from_other_hardware_are_left_out(tmp_path):
    play = Play(configured(tmp_path, {"training.learning_rate": [0.1, 0.2, 0.3]}))
    timings = {"001": {"ms": 1.0, "device": "H100"}, "002": {"ms": 2.0}, "003": {"ms": 4.0}}
    play.run(lambda trial: measured([int(trial.id)], **timings[trial.id]))
    time, size = tradeoff_charts({0: history_of(play)})
    assert [points(by_name(each.figure)["Pareto front"]) for each in (time, size)] == [[(3, 3)], [(1, 3)]]
    assert points(by_name(time.figure)["completed"]) == [(3, 3), (3, 2)]
    assert "all have 1 million parameters" in size.caption and "differ by up to 2 times" in time.caption
    assert "No swept key should change the time" in time.caption and time.caption.endswith("left out: 1.")


def test_a_key_of_the_users_data_may_change_the_time(tmp_path):
    play = Play(configured(tmp_path, {"data.image_size": [128, 512]}))
    play.run(lambda trial: measured([int(trial.id)], ms=trial.params["data.image_size"] / 128))
    time, _ = tradeoff_charts({0: history_of(play)})
    assert points(by_name(time.figure)["Pareto front"]) == [(1, 1), (4, 2)]


def test_seed_reruns_are_shown_with_their_finalist_and_not_as_settings(tmp_path):
    play = Play(configured(tmp_path, {"x": [0.1, 0.5]}, search={"finalists": 1, "finalist_seeds": 2}))
    page = page_of(play.run(lambda trial: measured([0.7 if trial.repeat_of else trial.params["x"]])))
    traces = by_name(figures_of(page)["parameter-1"])
    assert (traces["completed"]["y"], traces["seeds"]["y"]) == ([0.5, 0.1], [0.6])
    assert figures_of(page)["cost"]["data"][0]["y"] == [0.1, 0.5, 0.5]
    assert "trial 003, seed 43" in page and "0.6 ± 0.14" in page


def test_a_reused_trial_is_marked_wherever_it_shows(tmp_path):
    play = Play(configured(tmp_path, {"x": [1, 2]}))
    for trial, origin in (("001", None), ("002", "x/20260101-000000/007")):
        play.ledger.append(TrialCreated(trial, {"x": int(trial)}, {"training": {}}, None, origin))
        for record in measured([int(trial)])[:-1]:
            play.ledger.append(Reported(trial, record))
        play.ledger.append(TrialEnded(trial, "completed", None))
    page = page_of(play)
    assert "is reused from x/20260101-000000/007" in page and page.count(" reused</td>") == 1
    (hover,) = by_name(figures_of(page)["parameter-1"])["completed, reused"]["text"]
    assert "reused from x/20260101-000000/007" in hover

    play.ledger.append(TrialReset("002", "its model was not kept"))
    for record in measured([1.5, 2], ms=3.0)[:-1]:
        play.ledger.append(Reported("002", record))
    history = history_of(play).trials["002"]
    assert ([score for _, score in history.timed_scores], history.inference_ms) == ([1.5, 2], 3)


@pytest.mark.parametrize("name", ["banking", "unfinished-sweep"])
def test_a_sweep_of_the_first_release_says_what_it_did_not_record(tmp_path, name):
    page = report_html(*stored_sweep(tmp_path, name))
    assert page.count("Earlier releases did not.") == 2 and "did not count device time" in page
    assert ("parameter-1" in figures_of(page)) == ("Download next.yaml" in page) == (name != "banking")

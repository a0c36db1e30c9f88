"""Checks the device time that a sweep puts on record, and what the closing lines make of it."""

import pytest

from orchestrator.ledger.summary import summarise
from orchestrator.report.final_summary import closing_lines
from tests.orchestrator.support import Play, configured, training
from trials.records import DeviceUsed, Ended


def costing(seconds, needed_share=None):
    return [*[DeviceUsed(1, needed_share)] * seconds, *training([0.5])]


def closing(play):
    return "\n".join(closing_lines(summarise(play.state, play.folder)))


def test_the_cost_adds_up_over_attempts_and_a_lost_share_is_no_restart(tmp_path):
    outgrown = [DeviceUsed(2.5), Ended("failed", "it has outgrown its share", "share")]
    attempts = iter([outgrown, outgrown, costing(100), costing(20)])
    play = Play(configured(tmp_path, {"x": [1, 2]}, recovery={"max_restarts": 0})).run(
        lambda _: next(attempts)
    )
    found = [(each.outcome, each.restarts, each.device_seconds) for each in play.state.trials.values()]
    assert found == [("completed", 0, 105), ("completed", 0, 20)]
    assert play.folder.ledger.read_text().count("device_used") == 2 + 4 + 1
    assert "Cost:    2 min of device time" in closing(play)


def test_an_interrupted_sweep_keeps_its_cost_and_a_killed_one_nearly_all(tmp_path):
    play = Play(configured(tmp_path, {"x": [1]})).run(lambda _: costing(100), max_records=70)
    assert play.state.device_seconds == 60
    play.controller.close()
    assert play.resumed().run(lambda _: costing(5)).state.device_seconds == 75


def test_a_sweep_with_a_trial_that_was_not_counted_has_no_total(tmp_path):
    play = Play(configured(tmp_path, {"x": [1, 2]})).run(lambda trial: costing(9 * (trial.id == "002")))
    assert [each.device_seconds for each in play.state.trials.values()] == [None, 9]
    assert play.state.device_seconds is None
    assert "Cost" not in closing(play)


@pytest.mark.parametrize(
    ("gpus", "costs", "is_suggested"),
    [
        (1, [(10, 0.1), (10, 0.2), (15, 0.9)], True),
        (1, [(10, 0.1), (10, 0.2), (25, 0.9)], False),
        (1, [(10, 0.1)], False),
        ("auto", [(10, 0.1), (10, 0.2)], False),
        (0, [(10, None), (10, None)], False),
    ],
)
def test_sharing_is_suggested_if_whole_gpus_were_mostly_empty(tmp_path, gpus, costs, is_suggested):
    loaded = configured(tmp_path, {"x": list(range(len(costs)))}, resources={"gpus": gpus})
    play = Play(loaded).run(lambda trial: costing(*costs[trial.params["x"]]))
    tip = "2 trials needed at most 20% of their GPU's memory. With resources.gpus: auto"
    assert (tip in closing(play), "Tip" in closing(play)) == (is_suggested, is_suggested)

import time

import pytest

from orchestrator.ledger.reader import closing_events
from orchestrator.ledger.sweep_dir import Locked
from orchestrator.sweep.resume import differences, sweep_to_resume
from tests.orchestrator.support import Play, configured, training

SPACE = {"x": {"min": 0.0, "max": 1.0}}
SEARCH = {"max_trials": 2}


def played(folder, max_records=None):
    return Play(configured(folder, SPACE, search=SEARCH)).run(lambda trial: training([1]), max_records)


def test_the_latest_unfinished_sweep_is_resumed_unless_the_latest_is_extended(tmp_path):
    assert sweep_to_resume(configured(tmp_path, SPACE, search=SEARCH)) is None
    sweeps = [played(tmp_path, 2 if number in (1, 9) else None) for number in range(12)]
    assert sweep_to_resume(sweeps[0].loaded) == sweeps[9].folder
    assert sweep_to_resume(configured(tmp_path, SPACE, search={"max_trials": 3})) == sweeps[-1].folder


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"search": {"max_trials": 9}, "memory": {"limit": "1GB"}, "resources": {"workers": 2}}, None),
        ({"mlflow": {"tracking_uri": "http://localhost:1"}, "keep_models": 1}, None),
        ({"training": {"seed": 1}}, "training.seed: was not set, is now 1"),
        ({"memory": {"min_batch_size": 4}}, "memory.min_batch_size: was 1, is now 4"),
        ({"scheduler": "none"}, "scheduler.type: was forecast, is now none"),
        ({"parameters": {"x": {"min": 0.0, "max": 2.0}}}, "parameters.x.max: was 1.0, is now 2.0"),
    ],
)
def test_only_what_changes_results_is_a_difference(tmp_path, change, difference):
    state = played(tmp_path).state
    config = configured(tmp_path, **{"parameters": SPACE, "search": SEARCH} | change).resolved()
    assert differences(state, config, {}) == ([difference] if difference else [])


def test_changed_data_and_another_store_for_existing_runs_are_differences(tmp_path):
    state = played(tmp_path).state
    state.inputs, state.run_id = {"data": "aaa"}, "some-run"
    config = configured(tmp_path, SPACE, mlflow={"experiment": "other"}).resolved()
    assert differences(state, config, {"data": "bbb"}) == [
        "mlflow.experiment: was x, is now other",
        "the data has changed: its fingerprint was aaa, is now bbb",
    ]


def test_a_folder_has_one_holder_at_a_time(tmp_path):
    folder = played(tmp_path).folder
    with folder.locked():
        assert folder.is_in_use()
        with pytest.raises(Locked), folder.locked(wait=0):
            pass
    assert not folder.is_in_use()


def test_an_abandoned_sweep_of_another_config_is_passed_over(tmp_path):
    played(tmp_path, 2)
    edited = Play(configured(tmp_path, {"x": [1]})).run(lambda trial: training([1]))
    assert sweep_to_resume(edited.loaded) == edited.folder


def test_the_time_after_a_kill_does_not_count_against_the_budget(tmp_path, monkeypatch):
    play, later = played(tmp_path, 2), time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    for event in closing_events(play.state, "interrupted", "killed"):
        play.ledger.append(event)
    assert play.resumed().state.seconds < 3600


@pytest.mark.parametrize(
    ("newer", "change", "difference"),
    [
        ("search.finalist_seeds", {}, None),
        ("memory", {}, None),
        ("memory", {"memory": {"on_oom": "shrink"}}, "memory.on_oom: was not set, is now shrink"),
    ],
)
def test_a_key_that_is_newer_than_the_sweep_counts_only_off_its_default(tmp_path, newer, change, difference):
    state = played(tmp_path).state
    outer, _, name = newer.rpartition(".")
    del (state.config[outer] if outer else state.config)[name]
    config = configured(tmp_path, SPACE, search=SEARCH, **change).resolved()
    assert differences(state, config, {}) == ([difference] if difference else [])

"""Two configs of one file name and one `output_dir` keep their sweeps apart."""

import shutil

import pytest

from orchestrator.api.lookup import find_sweep, sweeps_of
from orchestrator.config.loader import load_config
from orchestrator.ledger.event_log import read_state
from orchestrator.retraining.retrain_runs import RetrainRun, newest_runs
from orchestrator.search.earlier_sweeps import earlier_scores
from orchestrator.sweep.resume import can_go_on, sweep_to_resume, unseen_sweeps
from tests.orchestrator.support import Play, configured, training
from tests.orchestrator.sweep.test_moved_project import as_released
from trials.errors import InputError


def config(folder, **more):
    """Each has the same text, which names a model of its own."""
    (folder / "model").mkdir(parents=True, exist_ok=True)
    return configured(folder, {"x": [0.1, 0.2]}, **{"output_dir": "../sweeps", "model": "./model"} | more)


def swept(loaded, max_records=None):
    return Play(loaded).run(lambda trial: training([trial.params["x"]]), max_records).folder


def ids(folder):
    return [each.id for each in sweeps_of(load_config(folder / "x.yaml", locations_only=True))]


def test_neither_sees_resumes_learns_from_or_clears_the_others(tmp_path):
    a, b = config(tmp_path / "a"), config(tmp_path / "b", search={"warm_start": 1})
    RetrainRun(ended := swept(a), "x@champion").write()
    unfinished = swept(a, 2)
    assert (sweeps_of(b), sweep_to_resume(b), earlier_scores(b, {})) == ([], None, {})
    assert list(newest_runs(b, "x@champion")) == []
    with pytest.raises(InputError, match=r"but for another x\.yaml's\. To share those, set `name: x`"):
        find_sweep(b)
    assert (own := Play(b)).state.first_settings == []
    assert (sweeps_of(a), sweeps_of(b)) == ([unfinished, ended], [own.folder])
    assert sweep_to_resume(config(tmp_path / "a", keep_models=1)) == unfinished


@pytest.mark.parametrize("output_dir", ["../sweeps", "{}/outside"])
def test_each_keeps_its_own_when_it_or_the_project_moves(tmp_path, output_dir):
    old, new, place = tmp_path / "old", tmp_path / "new", output_dir.format(tmp_path)
    a, b = ([swept(config(old / name, output_dir=place)).id] for name in "ab")
    old.rename(new)
    assert (ids(new / "a"), ids(new / "b")) == (a, b)
    a.insert(0, swept(load_config(new / "a" / "x.yaml")).id)
    b.insert(0, swept(load_config(new / "b" / "x.yaml")).id)
    for before, after in ("ac", "cd", "da"):
        (new / before).rename(new / after)
        assert (ids(new / after), ids(new / "b")) == (a, b)
        a.insert(0, swept(load_config(new / after / "x.yaml")).id)
        assert (ids(new / after), ids(new / "b")) == (a, b)
    shutil.rmtree(new / "a")
    assert ids(new / "b") == b


def test_a_copy_that_shares_the_output_dir_starts_without_sweeps(tmp_path):
    own = swept(config(tmp_path / "old", output_dir=str(tmp_path / "outside"))).id
    assert (ids(shutil.copytree(tmp_path / "old", tmp_path / "new")), ids(tmp_path / "old")) == ([], [own])


@pytest.mark.parametrize("nights_kept", [1, 2, 9])
def test_a_config_that_is_checked_out_anew_each_night_keeps_its_sweeps(tmp_path, nights_kept):
    folders = []
    for night in range(5):
        shutil.rmtree(tmp_path / f"night-{night - nights_kept}", ignore_errors=True)
        loaded = config(tmp_path / f"night-{night}", model="org/model")
        assert ids(loaded.path.parent) == [each.id for each in folders]
        assert not folders or can_go_on(loaded, read_state(sweep_to_resume(loaded).ledger), {})
        assert not unseen_sweeps(loaded)
        folders.insert(0, swept(loaded, 2))


@pytest.mark.parametrize("difference", ["text", "code", "file"])
def test_one_that_may_mean_another_experiment_is_told_how_to_share(tmp_path, difference):
    model = "./model" if difference == "file" else "org/model"
    swept(config(tmp_path / "a", model=model))
    other = config(tmp_path / "b", model=model, **{"keep_models": 1} if difference == "text" else {})
    for name in "ab":
        (tmp_path / name / "loader.py").write_text(f"# {name if difference == 'code' else ''}")
    assert sweeps_of(other) == [] and "set `name: x`" in unseen_sweeps(other)
    swept(other)
    assert not unseen_sweeps(other)
    (beside := other.path.with_suffix(".yml")).write_text(other.path.read_text().replace("0.2", "0.3"))
    assert sweeps_of(load_config(beside)) == []


def test_a_name_that_is_set_shares_sweeps_as_do_released_ones_and_submitted_jobs(tmp_path):
    unnamed, named = swept(config(tmp_path / "a")), swept(config(tmp_path / "b", name="x"))
    as_released(released := swept(config(tmp_path / "c")))
    submitted = swept(config(tmp_path / "_ray_pkg_1"))
    for loaded in (config(tmp_path / "d", name="x"), config(tmp_path / "_ray_pkg_2")):
        assert sweeps_of(loaded) == [submitted, released, named, unnamed]
    assert sweeps_of(config(tmp_path / "e")) == [submitted, released, named]

"""Two configs of one file name and one `output_dir` keep their sweeps apart."""

import shutil

import pytest

from orchestrator.api.lookup import find_sweep, sweeps_of
from orchestrator.config.loader import load_config
from orchestrator.retraining.retrain_runs import RetrainRun, newest_runs
from orchestrator.search.earlier_sweeps import earlier_scores
from orchestrator.sweep.resume import sweep_to_resume
from tests.orchestrator.support import Play, configured, training
from tests.orchestrator.sweep.test_moved_project import as_released
from trials.errors import InputError


def config(folder, **more):
    folder.mkdir(parents=True, exist_ok=True)
    return configured(folder, {"x": [0.1, 0.2]}, **{"output_dir": "../sweeps"} | more)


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


def test_a_name_that_is_set_shares_sweeps_as_do_released_ones_and_submitted_jobs(tmp_path):
    unnamed, named = swept(config(tmp_path / "a")), swept(config(tmp_path / "b", name="x"))
    as_released(released := swept(config(tmp_path / "c")))
    submitted = swept(config(tmp_path / "_ray_pkg_1"))
    for loaded in (config(tmp_path / "d", name="x"), config(tmp_path / "_ray_pkg_2")):
        assert sweeps_of(loaded) == [submitted, released, named, unnamed]
    assert sweeps_of(config(tmp_path / "e")) == [submitted, released, named]

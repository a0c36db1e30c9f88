"""The ledger says which sweep is the latest, and a user's copy of a sweep counts for nothing."""

import shutil

import pytest

from orchestrator.api.lookup import find_sweep, sweeps_of
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.retraining.retrain_runs import RetrainRun, clear_weights, newest_runs
from orchestrator.search.earlier_sweeps import earlier_scores
from orchestrator.sweep.resume import sweep_to_resume
from tests.orchestrator.support import Play, configured, training

NAMES = ["best-so-far", "20990101", "20990101-000000", "20000101-000000", "{} copy", "{}-002", ".hidden"]


def played(folder, values, max_records=None):
    play = Play(configured(folder, {"x": values}))
    return play.run(lambda trial: training([trial.params["x"]]), max_records)


def copy_of(folder, name):
    return SweepFolder(shutil.copytree(folder.path, folder.path.with_name(name.format(folder.path.name))))


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_is_neither_the_latest_nor_listed_but_can_be_opened(tmp_path, name):
    old = played(tmp_path, [0.1, 0.2], max_records=2)
    copy = copy_of(old.folder, name)
    old, new = old.resumed().run(lambda trial: training([trial.params["x"]])), played(tmp_path, [0.1, 0.3])
    assert sweeps_of(new.loaded) == [new.folder, old.folder]
    assert find_sweep(new.loaded) == sweep_to_resume(old.loaded) == new.folder
    assert [each.is_latest() for each in (new.folder, old.folder, copy)] == [True, False, False]
    assert find_sweep(new.loaded, copy.path.name) == copy
    later = configured(tmp_path, {"x": {"min": 0.0, "max": 1.0}})
    assert list(earlier_scores(later, {})) == [new.folder.id, old.folder.id]


@pytest.mark.parametrize("names", [("zz", "aa"), ("20990101-000000", "20000101-000000")])
def test_renamed_sweeps_keep_their_order(tmp_path, names):
    plays = [played(tmp_path, [0.1]), played(tmp_path, [0.2])]
    for play, name in zip(plays, names, strict=True):
        play.folder.path.rename(play.folder.path.with_name(name))
    assert [each.path.name for each in sweeps_of(plays[0].loaded)] == [names[1], names[0]]


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_damaged_copy_is_listed_last(tmp_path, name):
    play = played(tmp_path, [0.1])
    (copy := copy_of(play.folder, name)).ledger.write_text("not JSON\n")
    assert sweeps_of(play.loaded) == [play.folder, copy]


def test_retrain_keeps_the_latest_weights_and_those_in_the_users_folders(tmp_path):
    folders = [played(tmp_path, [0.1]).folder for _ in range(4)]
    for folder in folders:
        folder.model("001").mkdir(parents=True)
        RetrainRun(folder, "x@champion", "kept").write()
    copies = [copy_of(folders[0], "best-so-far"), copy_of(folders[3], "20990101-000000")]
    folders[1] = SweepFolder(folders[1].path.rename(folders[1].path.with_name("for-the-paper")))
    clear_weights(list(newest_runs(configured(tmp_path, {}), "x@champion"))[2:], None, pytest.fail)
    assert [each.model("001").exists() for each in (*folders, *copies)] == [False] + [True] * 5

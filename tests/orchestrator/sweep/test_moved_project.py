"""Sweeps go on in a project that was moved, copied or restored, and a copy leaves its original alone."""

import json
import random
import shutil
import sys
from pathlib import Path

import pytest

from orchestrator import load_sweep
from orchestrator.cli.app import app
from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.first_reads import FirstReads
from orchestrator.config.loader import load_config
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.moves import Place
from orchestrator.ledger.storage_record import FILE
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.retraining.retrain_runs import RetrainRun, clear_weights
from orchestrator.search.earlier_sweeps import earlier_scores
from orchestrator.signals import Signals
from orchestrator.sweep.resume import can_go_on, sweep_to_resume
from orchestrator.sweep.sync import sync_sweeps
from orchestrator.tracking.connection import open_client
from tests.orchestrator.support import Play, configured, training
from tests.orchestrator.sweep.test_reuse import Sweep
from tests.orchestrator.tracking.support import add_empty_store, writer_of
from tests.orchestrator.tracking.test_relocation import forget_artifact_locations
from trials.records import Started

MODELS = {"./small": 0.1, "../large": 0.2}


def project(root, outside=None, **config):
    """Returns a config whose swept models lie beside it, above it, and perhaps outside the project."""
    for name in MODELS:
        (root / "configs" / name).mkdir(parents=True, exist_ok=True)
    space = {"model.name": [*MODELS, *([str(outside)] if outside else [])], "x": [0.01, 0.02]}
    return configured(root / "configs", space, **config)


def scores(trial):
    size = {"small": 0.1, "large": 0.2}.get(Path(trial.params["model.name"]).name, 0.3)
    return training([size + trial.params["x"]])


def moved(root, target, move=shutil.move):
    target.parent.mkdir(parents=True, exist_ok=True)
    move(root, target)
    return load_config(target / "configs" / "x.yaml")


def forget_module(name, folder):
    """A command would start in a new process."""
    del sys.modules[name]
    sys.path.remove(str(folder))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_released(folder):
    lines = map(json.loads, folder.ledger.read_text().splitlines())
    newer = ("config_folder", "config_files", "written")
    kept = ({key: value for key, value in line.items() if key not in newer} for line in lines)
    folder.ledger.write_text("".join(f"{json.dumps(line)}\n" for line in kept))


@pytest.mark.parametrize("seed", range(12))
def test_a_sweep_that_moves_again_and_again_ends_as_if_it_had_run_in_its_last_place(tmp_path, seed):
    rng, root, outside = random.Random(seed), tmp_path / "first", tmp_path / "outside"
    outside.mkdir()
    config = {
        "output_dir": rng.choice(["sweeps", "../results", ".", str(tmp_path / "shared")]),
        "storage": rng.choice([None, "../storage", "s3://bucket/x"]),
        "mlflow": {"tracking_uri": rng.choice([None, "sqlite:///../my.db?timeout=5", "http://localhost:1"])},
        "search": {"method": rng.choice(["grid", "random"]), "start_with": [{"model.name": "./small"}]},
    }

    class Unstored(Play):
        def begin(self, started, store):
            return super().begin(started, ArtifactStore(self.folder, None, 1, pytest.fail))

    play = Unstored(project(root, outside, **config)).run(scores, rng.randrange(1, 9))
    if seed % 2 and "shared" not in config["output_dir"]:
        as_released(play.folder)
    for name in ("deep/er/second", "third"):
        loaded, root = moved(root, tmp_path / name), tmp_path / name
        folder = sweep_to_resume(loaded)
        (state := read_state(folder.ledger)).run_id = "linked"
        assert can_go_on(loaded, state, {})
        other = load_config(loaded.path, ["mlflow.tracking_uri=sqlite:///other.db"])
        assert not can_go_on(other, state, {})
        play = Unstored(loaded, folder).run(scores, None if name == "third" else rng.randrange(1, 9))
    whole = Unstored(load_config(loaded.path, ["name=whole"])).run(scores)
    assert play.results() == whole.results() and len(play.results()) == 6
    assert [each.params for each in load_sweep(loaded.path).trials] == [each for each, *_ in whole.results()]
    assert not (tmp_path / "first").exists()


def test_the_report_of_a_released_sweep_gives_a_winners_config_for_the_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(Signals, "install", lambda signals: None)
    (tmp_path / "old" / "configs" / "small").mkdir(parents=True)
    loaded = configured(tmp_path / "old" / "configs", {"model.name": ["./small"], "x": [0.01]})
    as_released(Play(loaded).run(scores).folder)
    loaded, page = moved(tmp_path / "old", tmp_path / "new", shutil.copytree), tmp_path / "report.html"
    app(["report", str(loaded.path), "--output", str(page)], standalone_mode=False)
    winner = page.read_text().partition("name: x-winner")[2].partition("</pre>")[0]
    assert str(tmp_path / "new" / "configs" / "small") in winner and str(tmp_path / "old") not in winner


def test_another_model_in_a_moved_project_is_still_a_difference(tmp_path):
    play = Play(project(tmp_path / "old")).run(scores, 2)
    loaded = moved(tmp_path / "old", tmp_path / "new")
    (tmp_path / "new" / "small").mkdir()
    loaded.path.write_text(loaded.path.read_text().replace("./small", "../small"))
    assert not can_go_on(load_config(loaded.path), play.state, {})


def test_another_config_of_the_same_name_and_output_dir_is_no_move(tmp_path):
    config = {"name": "x", "output_dir": str(tmp_path / "shared")}
    play = Play(project(tmp_path / "a", **config)).run(scores, 2)
    other = project(tmp_path / "b", **config)
    assert not can_go_on(other, play.state, {})
    shutil.rmtree(tmp_path / "a")
    assert can_go_on(other, play.state, {})


@pytest.mark.slow
def test_a_copy_reuses_and_learns_from_its_own_sweeps(tmp_path):
    (old := tmp_path / "old" / "configs").mkdir(parents=True)
    (old / "script.py").write_text("def build(settings): ...\n")
    (tmp_path / "old" / "words.txt").write_text("a")

    class Reading(Sweep):
        def __init__(self, loaded):
            words = {str(loaded.path.parents[1] / "words.txt"): "ca978112ca1bbdca"}
            self.started = Started(10, 42, {"data_fingerprint": "rows"}, words)
            super().__init__(loaded)

        def train(self, trial):
            return super().train(trial, scores(trial)[-2].score)

    first = Reading(project(old.parent, search={"reuse": True, "warm_start": 1})).run()
    loaded = moved(old.parent, tmp_path / "new", shutil.copytree)
    (tmp_path / "old" / "words.txt").write_text("b")
    forget_module("script", old)
    best = {"model.name": str(tmp_path / "new" / "large"), "x": 0.02}
    other_seed = load_config(loaded.path, ["search.seed=1"])
    assert earlier_scores(other_seed, {})[first.folder.id][0][0] == best
    reads = FirstReads({})
    reads.replay(sweep_to_resume(loaded).ledger, Place.today(loaded))
    assert list(reads.files) == [str(tmp_path / "new" / "words.txt")]
    second = Reading(loaded).run()
    assert (second.state.first_settings, len(second.reused), second.trained) == ([best], 4, [])


def stored(play, trial_id, *names):
    store = ArtifactStore(play.folder, play.loaded.config.storage, 1, pytest.fail)
    for path in (store.trial(trial_id) / name for name in names):
        path.mkdir(parents=True)
        (path / "weights").write_text(trial_id)
        store.storage.send(path)


def taken_over(loaded, folder, state=None):
    store = ArtifactStore(folder, loaded.config.storage, 1, pytest.fail)
    store.open()
    store.take_over(state or read_state(folder.ledger))
    return store


@pytest.fixture(params=["folder", "bucket"])
def storage(request, tmp_path, monkeypatch):
    """The bucket is a folder too, in which a key needs no parent."""
    from pyarrow import fs

    class Bucket(fs.LocalFileSystem):
        def open_output_stream(self, key):
            Path(key).parent.mkdir(parents=True, exist_ok=True)
            return super().open_output_stream(key)

    monkeypatch.setattr("trials.storage._open_bucket", lambda uri: (Bucket(), str(tmp_path / "shared")))
    return "s3://shared" if request.param == "bucket" else str(tmp_path / "shared")


@pytest.mark.parametrize("is_released", [False, True])
def test_a_copy_takes_its_files_from_a_shared_storage_and_deletes_only_its_own(
    tmp_path, storage, is_released
):
    play = Play(project(tmp_path / "old", storage=storage))
    taken_over(play.loaded, play.folder)
    play.run(scores, 6)
    stored(play, "001", "model")
    stored(play, "002", "checkpoint-a")
    if is_released:
        (play.folder.path / FILE).unlink()
    before = files_in(tmp_path / "shared")
    cleared = sweep_to_resume(moved(tmp_path / "old", tmp_path / "other", shutil.copytree))
    clear_weights([RetrainRun(cleared, "x@champion")], storage, pytest.fail)
    loaded = moved(tmp_path / "old", tmp_path / "new", shutil.copytree)
    shutil.rmtree((folder := sweep_to_resume(loaded)).path / "trials", ignore_errors=True)
    taken_over(loaded, folder)
    shutil.rmtree(folder.path / "trials", ignore_errors=True)
    store = taken_over(loaded, folder)
    for path in (store.trial("001") / "model", store.trial("002") / "checkpoint-a"):
        assert store.storage.receive(path) and (path / "weights").read_text() == path.parent.name
    store.discard_weights(["001", "002"])
    assert files_in(tmp_path / "shared") == before


def test_a_storage_that_has_come_along_is_used_where_it_is(tmp_path):
    play = Play(project(tmp_path / "old", storage="store"))
    taken_over(play.loaded, play.folder)
    loaded = moved(tmp_path / "old", tmp_path / "new")
    store = taken_over(loaded, sweep_to_resume(loaded))
    assert store.storage.root == tmp_path / "new" / "configs" / "store" / play.folder.id


def test_a_restored_backup_gets_no_checkpoint_of_a_trial_that_it_does_not_know(tmp_path, storage):
    play = Play(project(tmp_path, storage=storage)).run(scores, 6)
    stored(play, "002", "checkpoint-a")
    stored(play, "003", "checkpoint-a")
    play.folder.model("003").mkdir(parents=True)
    play.folder.model("001-best").mkdir(parents=True)
    before, store = files_in(tmp_path / "shared"), taken_over(play.loaded, play.folder)
    assert [store.storage.receive(store.trial(each) / "checkpoint-a") for each in ("002", "003")] == [
        True,
        False,
    ]
    assert before.items() <= files_in(tmp_path / "shared").items() and not play.folder.trial("003").exists()
    assert play.folder.model("001-best").exists()  # The user has made this one.


def test_two_copies_that_start_in_one_second_get_a_place_each(tmp_path, storage):
    stores = []
    for name in "ab":
        (folder := SweepFolder(tmp_path / name / "x" / "20260101-000000")).path.mkdir(parents=True)
        stores.append(ArtifactStore(folder, storage, 1, pytest.fail))
        stores[-1].open()
    stores[1].close()
    assert stores[0].storage.receive(stores[0].inputs / "marker")


@pytest.mark.slow
@pytest.mark.parametrize("database_is_from", ["the same time", "before a trial", "before the sweep"])
def test_a_backup_from_the_middle_of_a_sweep_ends_with_one_whole_run_a_trial(
    tmp_path, tmp_path_factory, monkeypatch, database_is_from
):
    monkeypatch.setattr("orchestrator.tracking.runs.report_html", lambda state, folder: "")
    old, loaded = tmp_path / "old", project(tmp_path / "old")
    database, older = add_empty_store(old / "configs", tmp_path_factory) / "sweeps" / "mlflow.db", {}
    play, older["before the sweep"] = Play(loaded), database.read_bytes()
    for name, records in {"before a trial": 2, "the same time": 6}.items():
        play = play.resumed().run(scores, records)
        assert writer_of(play).finish()
        older[name] = database.read_bytes()
    (adapter := play.folder.model("002") / "adapter_config.json").parent.mkdir(parents=True)
    adapter.write_text(json.dumps({"base_model_name_or_path": str(old / "large")}))
    loaded, before = moved(old, new := tmp_path / "new", shutil.copytree), files_in(old)
    (new / database.relative_to(old)).write_bytes(older[database_is_from])
    forget_artifact_locations()
    uri = loaded.config.mlflow.tracking_uri
    assert load_sweep(loaded.path).summary["mlflow"]["tracking_uri"] == uri

    assert sync_sweeps(load_config(loaded.path, locations_only=True), pytest.fail)
    folder = sweep_to_resume(loaded)
    assert json.loads(folder.summary.read_text())["directory"] == str(folder.path)
    assert str(new / "large") in (new / adapter.relative_to(old)).read_text()
    play = Play(loaded, folder).run(scores)
    assert writer_of(play).finish()
    runs = open_client(uri).search_runs([play.state.experiment_id])
    assert {run.info.run_id: (run.info.status, run.data.metrics.get("score")) for run in runs} == {
        play.state.run_id: ("FINISHED", None),
        **{each.run_id: ("FINISHED", each.score) for each in play.state.trials.values()},
    }
    assert files_in(old) == before

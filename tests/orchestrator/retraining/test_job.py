"""Runs `retrain` and `rollback` on a real registry, with a ready-made model and made-up scores."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import mlflow
import pytest

from orchestrator.config.loader import load_config
from orchestrator.ledger.sweep_dir import Locked
from orchestrator.retraining.custom import cluster
from orchestrator.retraining.held_out import with_held_out_data
from orchestrator.retraining.lock import model_name
from orchestrator.tracking.connection import open_client
from tests.end_to_end.support import free_port
from tests.orchestrator.retraining.support import killed_at, registry_of, stored_weights
from tests.orchestrator.support import collapse
from tests.orchestrator.sweep.test_moved_project import files_in, forget_module
from tests.orchestrator.tracking.test_relocation import forget_artifact_locations
from tests.support import each_sample
from trials.errors import InputError
from trials.records import Started
from trials.scoring.evaluation import Evaluation, Examples
from trials.snapshot import hash_file
from trials.storage import StorageFailed


def test_a_rollback_stands_until_something_changes(project):
    assert project.retrain() == ("promoted", 1) and project.started_with == []
    with pytest.raises(InputError, match="stays on version 1: it replaced no earlier champion"):
        project.rollback()
    assert project.retrain("data.test_fraction=0.3") == ("promoted", 2)
    assert (project.started_with, project.held_out) == ([{"training.seed": 7}], 0.1)
    assert project.rollback() == 1
    shutil.copy(project.folder / "train.jsonl", project.folder / "renamed.jsonl")
    assert project.retrain("data.test_fraction=0.3", "data.files=renamed.jsonl") == ("skipped", 1)
    assert project.retrain("data.test_fraction=0.3", force=True) == ("promoted", 3)
    assert project.rollback() == 1
    assert project.versions() == {1: "promoted", 2: "rolled_back", 3: "rolled_back"}
    (project.folder / "model" / "notes.txt").write_text("a new base model")
    project.gain = -0.1
    assert project.retrain("data.test_fraction=0.3") == ("kept", 1)


def test_a_file_that_is_overwritten_during_the_sweep_is_scored_as_it_was(project):
    first = (project.folder / "train.jsonl").read_text()
    assert project.retrain() == ("promoted", 1)
    original, project.while_sweeping = project.scored_on, project.change_data
    # The second share is larger than the champion's, so the comparison needs another split than the sweep.
    for version, fraction in ((2, 0.1), (3, 0.3)):
        (project.folder / "train.jsonl").write_text(first)
        assert project.retrain(f"data.test_fraction={fraction}", force=True) == ("promoted", version)
        assert project.scored_on == original
    assert project.retrain("data.test_fraction=0.3") == ("promoted", 4)
    assert project.scored_on != original


def test_a_subfolder_of_the_base_model_counts_but_an_earlier_releases_attempt_still_matches(project):
    nested = project.folder / "model" / "pooling" / "config.json"
    project.retrain()
    nested.parent.mkdir()
    nested.write_text("{}")
    project.format = 1
    assert project.retrain() == ("promoted", 2)
    assert project.retrain() == ("skipped", 2)


def test_a_version_that_never_got_the_alias_is_deleted_when_the_data_has_changed(project, monkeypatch):
    project.retrain()
    killed_at(monkeypatch, project, "set_registered_model_alias")
    assert project.versions() == {1: "promoted", 2: "pending"}
    project.change_data()
    project.gain = -0.1
    assert project.retrain() == ("kept", 1)
    assert project.versions() == {1: "promoted"}


def test_a_kill_after_the_alias_moved_is_recorded_later_and_undoes_no_rollback(project, monkeypatch):
    project.retrain()
    killed_at(monkeypatch, project, "set_model_version_tag")
    assert project.rollback() == 1
    assert project.retrain() == ("promoted", 1)
    assert (project.sweeps, project.versions()) == (2, {1: "promoted", 2: "rolled_back"})
    assert project.retrain() == ("skipped", 1)


def test_a_model_that_cannot_be_packaged_is_reported_without_a_traceback(project, monkeypatch):
    full = mlflow.MlflowException("No space left on device")
    monkeypatch.setattr("mlflow.pyfunc.save_model", mock.Mock(side_effect=full))
    with pytest.raises(StorageFailed, match="No space left"):
        project.retrain()


def test_a_failure_keeps_the_champion_and_is_tried_again(project):
    project.retrain()
    project.change_data()
    project.damage = "model.safetensors"
    assert (project.retrain(), project.failure) == (("kept", 1), "failure")
    project.damage, project.records = None, collapse()
    assert (project.retrain(), project.failure) == (("kept", 1), "no model")
    assert (project.sweeps, project.versions()) == (3, {1: "promoted"})


def test_old_sweeps_lose_their_weights_but_registered_models_do_not(project):
    for _ in range(3):
        project.retrain("retrain.keep_sweeps=1", force=True)
    sweeps = sorted((project.folder / "sweeps" / "x").glob("2*"))
    assert [any(each.rglob("*.safetensors")) for each in sweeps] == [False, False, True]
    assert all((each / "summary.json").exists() for each in sweeps)
    assert project.rollback() == 2
    run_id = project.registry.client.get_model_version("x", "1").run_id
    stored_weights(project, run_id).unlink()
    with pytest.raises(InputError, match="stays on version 2: version 1 does not load"):
        project.rollback()


@pytest.mark.sqlite_only
def test_two_configs_of_one_registry_share_the_lock(project):
    uri = f"mlflow.tracking_uri=sqlite:///{project.folder}/sweeps/mlflow.db"
    with registry_of(load_config(project.folder / "x.yaml")), pytest.raises(Locked):
        project.retrain("output_dir=elsewhere", uri)


def test_a_registry_that_is_down_is_reported_without_its_password(project, short_waits):
    with pytest.raises(StorageFailed, match="cannot use MLflow") as raised:
        project.retrain(f"mlflow.tracking_uri=http://me:hunter2@127.0.0.1:{free_port()}")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("name=it's", "retrain.model: .* cannot name a registered model"),
        ("retrain.model=a@b", "retrain.model: .* cannot name a registered model"),
        ("retrain.alias=latest", "retrain.alias: MLflow refuses"),
    ],
)
def test_refusals(project, override, message):
    with pytest.raises(InputError, match=message):
        config = with_held_out_data(load_config(project.folder / "x.yaml", [override])).config
        model_name(config.retrain, config.name)


def test_a_store_that_is_down_for_one_run_costs_no_second_sweep(project, monkeypatch):
    project.retrain()
    project.change_data()
    with monkeypatch.context() as outage:
        outage.setattr(mlflow.artifacts, "download_artifacts", mock.Mock(side_effect=OSError("503")))
        assert (project.retrain(), project.failure) == (("kept", 1), "failure")
    assert (project.retrain(), project.sweeps) == (("promoted", 2), 2)


def test_it_skips_neither_after_a_failed_forced_run_nor_when_the_model_was_deleted(project):
    scaled = "search.learning_rate_scaling=sqrt", "parameters.training.learning_rate=[1e-3]"
    assert project.retrain(*scaled) == ("promoted", 1)
    project.registry.client.delete_registered_model("x")
    assert project.retrain(*scaled) == ("promoted", 1)
    project.records = collapse()
    project.retrain(*scaled, force=True)
    assert project.retrain(*scaled) == ("kept", 1)


def test_a_champion_that_may_have_seen_the_held_out_rows_is_pointed_out(project):
    project.retrain("data.files={train: train.jsonl, test: train.jsonl}")
    project.retrain()
    assert "the champion may have trained on" in project.registry.champion().value("reason")


@pytest.mark.sqlite_only
@each_sample("registered")
def test_versions_of_an_earlier_release_are_challenged_and_rolled_back_to(project, stored):
    client = open_client(f"sqlite:///{project.folder}/sweeps/mlflow.db")
    client.create_registered_model("x")
    for tags in json.loads((stored / "tags.json").read_text()):
        client.create_model_version("x", (stored / "package").as_uri(), tags=tags)
    client.set_registered_model_alias("x", "champion", "2")
    assert project.retrain("data.test_fraction=0.3") == ("promoted", 3)
    assert (project.started_with, project.held_out) == ([{"training.seed": 7}], 0.1)
    assert [project.rollback(), project.rollback()] == [2, 1]


CUSTOM = ("task=retrained:build", "metric={name: accuracy, goal: maximize}")


@pytest.fixture
def custom(project, monkeypatch):
    """Makes up what the build function's jobs find, by whose model they score."""
    (project.folder / "retrained.py").write_text("def build(settings): ...")
    (project.folder / "x.yaml").write_text(json.dumps({"task": "text-classification", "parameters": {}}))
    found = Evaluation({"accuracy": 0.5}, 1.0, Examples(2, ["a", "b"], ["0", "1"], True), fingerprint="data")
    project.found = {"untrained": found, "challenger": found, "champion": found}

    def score(jobs, folder, settings, commits, tier):
        who = "untrained" if folder is None else "champion" if "version-" in str(folder) else "challenger"
        return project.found[who]

    def change(who, **fields):
        project.found[who] = replace(project.found[who], **fields)

    monkeypatch.setattr(cluster.Jobs, "score", score)
    project.change = change
    return project


def test_a_custom_trainer_is_skipped_only_if_all_that_it_reads_is_known_to_be_the_same(custom):
    words = custom.folder / "words.txt"
    words.write_text("a")
    custom.records = [Started(32, 0, {}, {str(words): hash_file(words)[:16]}), *custom.records]
    assert [custom.retrain(*CUSTOM) for _ in range(2)] == [("promoted", 1), ("skipped", 1)]
    words.write_text("b")
    assert custom.retrain(*CUSTOM) == ("kept", 1)
    words.write_text("a")
    custom.change("untrained", fingerprint=None)
    assert [custom.retrain(*CUSTOM) for _ in range(2)] == [("kept", 1)] * 2


def test_a_custom_trainers_attempt_under_the_earlier_default_scheduler_still_matches(custom):
    swept = [*CUSTOM, "parameters.training.learning_rate={min: 1e-5, max: 1e-3}", "search.max_trials=1"]
    assert custom.retrain(*swept, "scheduler=asha") == ("promoted", 1)
    assert custom.retrain(*swept) == ("skipped", 1)


def test_an_attempt_that_was_stored_with_its_secret_still_matches(custom, monkeypatch):
    (custom.folder / "x.yaml").write_text(json.dumps({"model": "./model", "parameters": {}}))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("trials.masking.settings.secrecy", lambda key, value: 0)
        assert custom.retrain(*CUSTOM, "model.github_token=letmein99") == ("promoted", 1)
    assert "letmein99" in next(custom.folder.rglob("ledger.jsonl")).read_text()
    assert custom.retrain(*CUSTOM, "model.github_token=rotated77") == ("skipped", 1)
    forget_module("retrained", custom.folder)
    custom.folder = custom.folder.rename(custom.folder.with_name("moved"))
    forget_artifact_locations()
    assert custom.retrain(*CUSTOM, "model.github_token=rotated77") == ("skipped", 1)
    assert custom.retrain(*CUSTOM, "model.github_token=rotated77", "model.width=2") == ("kept", 1)


def test_what_would_waste_a_custom_trainers_sweep_is_found_before_it(custom):
    custom.retrain(*CUSTOM)
    with pytest.raises(InputError, match=r"retrain\.require_significance: .* no interval"):
        custom.retrain(*CUSTOM, "retrain.require_significance=true")
    with pytest.raises(InputError, match="x@champion is a model of retrained:build, so text-classification"):
        custom.retrain("model=./model", "data.files=train.jsonl")
    custom.change("champion", weights=2.0)
    assert (custom.retrain(*CUSTOM, force=True), custom.failure) == (("kept", 1), "failure")
    assert "it has other weights" in custom.reason
    for metrics, message in (({}, "Return a test_dataset"), ({"loss": 1.0}, "lack accuracy")):
        custom.change("untrained", metrics=metrics)
        with pytest.raises(InputError, match=message):
            custom.retrain(*CUSTOM)
    assert custom.sweeps == 1


def test_the_comparison_has_the_tests_name_of_the_metric_and_the_scripts_caveats(custom):
    for who, score in (("untrained", 0.1), ("champion", 0.5), ("challenger", 0.6)):
        custom.change(who, metrics={"f1": score}, validation_names=["dev"], caveats=["it was cut short"])
    assert [custom.retrain(*CUSTOM, "metric.name=dev_f1", force=True)[1] for _ in range(2)] == [1, 2]
    assert custom.reason.startswith("the challenger's f1 is 0.6 on 2 held-out rows and the champion's 0.5")
    assert custom.reason.endswith("; it was cut short")


def test_a_champion_that_may_misread_its_inputs_must_also_lose_with_its_old_score(custom):
    custom.retrain(*CUSTOM)
    unknown = Examples(2, ["c", "d"], ["0", "1"], True)
    custom.change("champion", test=unknown, metrics={"accuracy": 0.1})
    custom.change("challenger", test=unknown, metrics={"accuracy": 0.4})
    assert (custom.retrain(*CUSTOM, force=True), custom.failure) == (("kept", 1), "failure")
    custom.change("challenger", metrics={"accuracy": 0.6})
    assert (custom.retrain(*CUSTOM), custom.sweeps) == (("promoted", 2), 2)
    assert "may have another vocabulary" in custom.reason
    run_id = custom.registry.client.get_model_version("x", "1").run_id
    stored_weights(custom, run_id).write_text("torn")
    with pytest.raises(InputError, match=r"model\.safetensors is not as it was scored"):
        custom.rollback()


def test_a_custom_trainer_goes_on_in_a_copy_of_its_project_and_leaves_the_original_alone(custom, monkeypatch):
    old, new = custom.folder, custom.folder.with_name("a copy")
    (words := old / "words.txt").write_text("a")
    custom.records = [Started(32, 0, {}, {str(words): hash_file(words)[:16]}), *custom.records]
    config = {"task": "retrained:build", "metric": {"name": "accuracy", "goal": "maximize"}}
    config |= {"parameters": {"model.name": ["./model"]}, "retrain": {"keep_sweeps": 1}}
    (old / "x.yaml").write_text(
        json.dumps(config | {"mlflow": {"tracking_uri": "sqlite:///sweeps/mlflow.db"}})
    )
    assert custom.retrain() == ("promoted", 1)
    custom.folder, before = shutil.copytree(old, new, copy_function=shutil.copy), files_in(old)
    forget_artifact_locations()
    forget_module("retrained", old)
    assert custom.retrain() == ("skipped", 1)
    (new / "words.txt").write_text("b")
    custom.change("challenger", metrics={"accuracy": 0.9})
    score, scored = cluster.Jobs.score, []
    monkeypatch.setattr(cluster.Jobs, "score", lambda *given: scored.append(given[2]) or score(*given))
    assert custom.retrain() == ("promoted", 2) and custom.started_with == [{"model.name": str(new / "model")}]
    assert {each["model"]["name"] for each in scored} == {str(new / "model")}
    assert len(list(new.glob("sweeps/x/*/trials/001/model"))) == 1 and files_in(old) == before
    shutil.rmtree(old)
    assert custom.rollback() == 1 and not old.exists()

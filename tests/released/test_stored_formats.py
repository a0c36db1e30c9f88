"""What each release has stored still opens. Add a sample for a new format, and never edit an old one."""

import json
import shutil
import sys

import pytest

from orchestrator.cluster.memory_cache import MemoryCache
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.retraining.retrain_runs import RetrainRun
from orchestrator.tracking.models.packaging import WEIGHTS
from tests.support import STORED, each_sample
from tests.trials.training.support import gap, make_spec, parts, run
from trials.prediction.model_info import InferenceOptions, inference_options


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def folder(request, tmp_path):
    return SweepFolder.newest_first(shutil.copytree(request.param, tmp_path / "sweeps"), "banking")[0]


def assert_holds(found, stored):
    """A later release may add fields."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format", "directory", "model_dir"}:
            assert_holds(found[key], stored[key])
    elif isinstance(stored, list):
        for one, other in zip(found, stored, strict=True):
            assert_holds(one, other)
    else:
        assert found == stored


def test_the_ledger_gives_the_summary_that_was_stored(folder):
    assert_holds(summarise(read_state(folder.ledger), folder), json.loads(folder.summary.read_text()))


def test_a_retraining_run_keeps_its_decision(folder):
    assert RetrainRun.read(folder) == RetrainRun(folder, "intents@champion", "promoted")


def test_a_model_keeps_how_it_reads_rows(folder):
    (folder.model("001") / "config.json").write_text("{}")
    options = inference_options(folder.model("001"), InferenceOptions())
    assert (options.task, options.max_length) == ("text-classification", 48)


def test_the_memory_cache_gives_its_hints(folder):
    assert MemoryCache(folder.path.parents[1]).known("a522ee7702fd1bae")["cpu"].findings["probe"]


@each_sample("unfinished-trial")
def test_a_trial_goes_on_from_its_checkpoint(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole, resumed = (
        run(make_spec(place, lambda _: parts()))
        for place in (tmp_path / "whole", shutil.copytree(stored, tmp_path / "resumed"))
    )
    assert "goes on from its checkpoint at step 4" in resumed.notices
    assert gap(resumed, whole) < 1e-4
    assert resumed.last.examples_seen == whole.last.examples_seen


@each_sample("unfinished-prediction")
def test_a_prediction_goes_on_from_its_journal(stored, project):
    work = shutil.copytree(stored, project.folder / "work")
    model = stored.with_name("registered") / "package" / WEIGHTS
    command = [sys.executable, "-m", "orchestrator", "predict", model, work / "in.jsonl"]
    command += ["--output", work / "out.jsonl", "--ray-address", "local"]
    ended = project.start_program(command).ends_with(0)
    assert "Resuming after row 16" in ended.err
    rows = (work / "out.jsonl").read_text().splitlines()
    saved = (stored / "out.jsonl.partial").read_text().splitlines()[1:]
    assert len(rows) == 30
    assert list(map(json.loads, rows[:16])) == list(map(json.loads, saved))

"""Each script in this folder, unmodified, gives as a trial under a memory limit what it gives by itself."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.scripts.cases import CASES
from tests.scripts.inputs import write_data, write_models
from tests.trials.training.support import flat
from trials import records as kinds
from trials.records import Caveat, Ended, Evaluated, Notice, Progress, Rejected, Started
from trials.spec import MemorySpec, Settings, TrialSpec
from trials.training import jobs
from trials.training.callbacks.reporter import real_metrics

FOLDER = Path(__file__).parent
BATCH_SIZE = 16


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_models(folder)
    write_data(folder)
    return folder


def arguments(case, inputs, output):
    given = case.args | {"output_dir": str(output)}
    return {
        name: each.format(inputs=inputs) if isinstance(each, str) else each for name, each in given.items()
    }


def run_plainly(case, inputs, output):
    """Returns the metrics that the script has saved."""
    given = arguments(case, inputs, output) | case.training
    with pytest.MonkeyPatch.context() as patch:
        words = [f"--{name}={each}" for name, each in given.items() if each is not None]
        patch.setattr(sys, "argv", [case.script, *words])
        patch.syspath_prepend(FOLDER)
        runpy.run_path(str(FOLDER / case.script), run_name="__main__")
    sys.modules.pop("span_trainer", None)
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    saved = [*history, json.loads((output / "all_results.json").read_text())]
    return real_metrics({name: value for each in saved for name, value in each.items()})


def make_spec(case, inputs, folder):
    script = {"args": arguments(case, inputs, folder / "unused"), "env": {}}
    settings = Settings({"model": {}, "data": {}, "training": case.training, "script": script})
    objective = case.metric, "minimize" if case.metric == "loss" else "maximize"
    memory = MemorySpec(limit_bytes=case.limit)
    return TrialSpec(case.script, settings, None, *objective, str(folder / "trial"), str(FOLDER), memory)


def with_prefix(metrics, *prefixes):
    parts = (name.partition("_") for name in metrics)
    return {rest: metrics[f"{first}_{rest}"] for first, _, rest in parts if first in prefixes}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_trial_that_splits_matches_the_plain_run(name, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    case, records = CASES[name], []
    plain = run_plainly(case, inputs, tmp_path / "plain")
    spec = make_spec(case, inputs, tmp_path)
    assert jobs.train(spec, records.append) == Ended("completed")
    assert jobs.test(spec, records.append) == Ended("completed")

    def of(kind):
        return [each for each in records if isinstance(each, kind)]

    last = of(Progress)[-1]
    assert of(Caveat | Rejected) == []
    assert [each.batch_size for each in of(Started)] == [BATCH_SIZE]
    assert (0 < last.settled_batch_size < BATCH_SIZE, last.exactness) == (True, "exact")
    assert not (tmp_path / "unused").exists()
    notices = [each.text for each in of(Notice)]
    assert len(notices) == len(case.notices), notices
    assert all(map(str.__contains__, notices, case.notices)), notices

    folders = spec.model_dir, tmp_path / "plain"
    ours, stocks = (load_file(each / "model.safetensors").keys() for each in folders)
    assert ours == stocks
    ours, stocks = (flat(case.load(each).state_dict()) for each in folders)
    assert float((ours - stocks).abs().max()) < 1e-5

    scored = (with_prefix(each.metrics, "eval") for each in of(Progress))
    best = next(each for each in scored if each.get(case.metric) == of(Evaluated)[-1].best)
    expected = with_prefix(plain, "eval")
    for each in case.split_dependent:
        assert each in notices[-1]
        del best[each], expected[each]
    assert best == pytest.approx(expected, rel=1e-4, abs=1e-6)
    tested = pytest.approx(with_prefix(plain, "test", "predict"), rel=1e-4)
    assert [each.metrics for each in of(kinds.Tested)] == [tested] * case.has_test_data

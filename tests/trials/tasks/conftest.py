from dataclasses import dataclass
from functools import cache

import pytest

from tests.trials.tasks.support import LORA, MODEL_OF, make_spec, run, save_model
from trials import records
from trials.spec import TrialSpec
from trials.training import jobs


@dataclass
class Trained:
    spec: TrialSpec
    trainer: object
    validated: dict[str, float]
    tested: dict[str, float]


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return cache(lambda kind: save_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def spec_for(tmp_path, model_folder):
    def spec_for(task, *overrides, kind=None, **rows):
        return make_spec(tmp_path / "trial", task, model_folder(kind or MODEL_OF[task]), *overrides, **rows)

    return spec_for


@pytest.fixture(scope="session")
def trained(tmp_path_factory, model_folder):
    """Trains and tests a trial of each task once, with ample memory. Tests must leave it as it is."""

    @cache
    def trial(task, lora):
        folder, base = tmp_path_factory.mktemp("trial"), model_folder(MODEL_OF[task])
        spec, trainers, build = make_spec(folder, task, base, *[LORA] * lora), [], jobs.build_trainer
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                jobs, "build_trainer", lambda *given: trainers.append(build(*given)) or trainers[-1]
            )
            progress = [each.metrics for each in run(jobs.train, spec) if isinstance(each, records.Progress)]
        (metrics,), (tested,) = [each for each in progress if "eval_loss" in each], run(jobs.test, spec)
        validated = {
            name.removeprefix("eval_"): metrics[name] for name in metrics if name.startswith("eval_")
        }
        return Trained(spec, trainers[0], validated, tested.metrics)

    return lambda task, lora=False: trial(task, lora)

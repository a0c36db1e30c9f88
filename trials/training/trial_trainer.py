"""Gives a job the Trainer that scores a saved model, from a task, a build function or a script."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trials.records import Caveat, Notice
from trials.spec import TrialSpec
from trials.tasks import is_script
from trials.training.callbacks.reporter import Send, real_metrics
from trials.training.outcomes import outcome_of_error, print_traceback
from trials.training.script.isolation.sandbox import Barred
from trials.training.script.running import Script, TrainsTwice
from trials.training.setup.components import components_for
from trials.training.setup.trainer import build_trainer

_OTHER_WEIGHTS = "the script tests other weights than the saved ones, so that is not its test score"


@dataclass(frozen=True)
class TrialTrainer:
    trainer: Any
    # It scores the weights that the Trainer then has, and gives nothing without test data. Call it once.
    test_metrics: Callable[[], dict[str, float]]


@contextmanager
def open_trainer(
    spec: TrialSpec,
    send: Send,
    keeps_outputs: bool = False,
    trainers_spec: TrialSpec | None = None,
    finish: Callable[[Script], None] = Script.finish,
) -> Iterator[TrialTrainer]:
    """A custom Trainer comes with fresh weights. `trainers_spec` may change a built-in task's arguments."""
    if is_script(spec.task):
        with Script(spec, keeps_outputs=keeps_outputs) as script:
            yield TrialTrainer(script.start(), lambda: _finish(script, finish, send))
        return
    components = components_for(spec, for_test=True)
    trainer = build_trainer(trainers_spec or spec, components)

    def test_metrics() -> dict[str, float]:
        if components.test_dataset is None:
            return {}
        metrics = real_metrics(trainer.evaluate(components.test_dataset, metric_key_prefix="test"))
        return {name.removeprefix("test_"): value for name, value in metrics.items()}

    yield TrialTrainer(trainer, test_metrics)


def _finish(script: Script, finish: Callable[[Script], None], send: Send) -> dict[str, float]:
    known = len(script.notices)
    try:
        finish(script)
    except Barred as effect:
        if not (script.final and script.final.is_named_test):
            send(Caveat(f"the script was stopped after its train(), where it {effect}"))
    except (Exception, SystemExit) as error:
        ended = outcome_of_error(error, script.spec)
        if ended.fault or isinstance(error, TrainsTwice):
            raise
        print_traceback()
        send(Caveat(f"the script failed after its train(): {ended.reason}"))
    for text in script.notices[known:]:
        send(Notice(text))
    assert script.final is not None
    if script.final.has_other_weights and not script.final.metrics:
        send(Caveat(_OTHER_WEIGHTS))
    return script.final.metrics

"""Loads the winner again, checks it against its validation results, and scores any test split."""

import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from transformers import TrainerCallback

from trials.batching import BatchCollapsed, CannotSplit
from trials.batching.memory import oom
from trials.batching.patching import replaced
from trials.errors import InputError
from trials.records import Caveat, Notice, Record, Rejected, Tested
from trials.spec import Settings, TrialSpec
from trials.training.callbacks.best_model import read_score_file
from trials.training.callbacks.reporter import Send, real_metrics
from trials.training.outcomes import outcome_of_error, print_traceback
from trials.training.saving.adapter import trains_adapter
from trials.training.saving.room import lacks_room, on_host, weight_bytes
from trials.training.saving.verification import Reference, verify
from trials.training.saving.weights import load_custom_model, load_weights
from trials.training.script.running import TrainsTwice
from trials.training.setup.components import with_batch_size
from trials.training.trial_trainer import open_trainer
from trials.units import MB

MAX_SECONDS_ON_HOST = 3600  # that an evaluation may have left
SECONDS_TO_JUDGE = 60  # The first batches also read the weights from the disk.
# Autocast would round merged weights back toward the 16-bit base, and so score another model.
_AS_PREDICT_RUNS = dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "torch_compile"), False)


def check_and_test(spec: TrialSpec, send: Send) -> None:
    with ExitStack() as stack:
        _check_and_test(spec, send, stack)


def _check_and_test(spec: TrialSpec, send: Send, stack: ExitStack) -> None:
    kept, is_custom = read_score_file(spec), spec.splits is None
    if spec.score is not None and kept.get("score", spec.score) != spec.score:
        found = f"{spec.metric} {kept['score']:.4g}"
        send(
            Caveat(f"its saved model, with {found}, is from an evaluation that it was stopped from reporting")
        )
    if spec.memory.on_oom == "shrink":
        spec = with_batch_size(spec, kept.get("batch_size"))
    if is_moved := trains_adapter(spec) and lacks_room(spec, spec.model_dir):
        size, spec = f"{weight_bytes(spec.model_dir) / MB:,.0f} MB", on_host(spec)
        send(Notice(f"its merged weights take {size}, too much for its device, so the host checks them"))
    trainer: Any = None
    verdict: Record | None = Caveat("its saved model could not be checked, as an earlier release saved it")
    is_models_fault = not is_custom  # A script may fail for reasons of its own.
    try:
        in_float32 = _in_float32(spec) if trains_adapter(spec) else None
        opened = stack.enter_context(open_trainer(spec, send, keeps_outputs=True, trainers_spec=in_float32))
        trainer = opened.trainer
        if is_moved:
            trainer.add_callback(_TimeLimit())
        if is_custom:
            is_models_fault, load = True, load_custom_model if "reference" in kept else load_weights
            if caveat := load(trainer, spec.model_dir):
                send(Caveat(caveat))
            is_models_fault = False
        if "reference" in kept:
            reference = Reference(**kept["reference"])
            verdict = verify(trainer, lambda: _evaluate(trainer), reference, spec)
    except (Exception, SystemExit) as error:
        if (ended := outcome_of_error(error, spec)).fault:
            raise
        print_traceback()
        lacks_memory = isinstance(error, BatchCollapsed | CannotSplit) or oom.classify(error) is not None
        may_need_device = is_moved and trainer is not None
        if is_models_fault and not (lacks_memory or may_need_device):
            verdict = Rejected(f"its saved model cannot be loaded and used: {ended.reason}", is_custom)
        else:
            verdict = Caveat(f"its saved model could not be checked: {ended.reason}")
        trainer = None if is_models_fault else trainer
    if verdict is not None:
        send(verdict)
    if trainer is None:
        return
    try:
        metrics = {} if isinstance(verdict, Rejected) else opened.test_metrics()
    except TrainsTwice as error:
        metrics = {}
        send(Rejected(str(error), depends_on_code=True))
    finally:
        trainer.end()
    stack.close()  # A script's files are stored before the sweep can end.
    if metrics:
        send(Tested(metrics))


def _evaluate(trainer: Any) -> dict[str, float]:
    # Outside its training, sentence-transformers gives an evaluator's metrics the names of the named sets.
    with replaced(trainer, "is_in_train", getattr(trainer, "evaluator", None) is not None):
        return real_metrics(trainer.evaluate())


def _in_float32(spec: TrialSpec) -> TrialSpec:
    training = spec.settings["training"] | _AS_PREDICT_RUNS
    return replace(spec, settings=Settings({**spec.settings, "training": training}))


class _TimeLimit(TrainerCallback):
    """Gives up an evaluation as soon as its pace says that it would keep the sweep from ending."""

    def __init__(self) -> None:
        self.on_evaluate()

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._began, self._batches = time.monotonic(), 0

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batches += 1
        seconds = time.monotonic() - self._began
        left = seconds * (len(kwargs["eval_dataloader"]) / self._batches - 1)
        if seconds > SECONDS_TO_JUDGE and left > MAX_SECONDS_ON_HOST:
            raise InputError(
                "its merged weights do not fit its device, and the host would take another "
                f"{left / 3600:.1f} hours. Raise resources.cpus, or use a device with more memory"
            )

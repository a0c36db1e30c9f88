"""The two jobs of a worker: training a trial, and scoring the winner on the test split."""

import gc
import platform
import traceback
from importlib.metadata import version
from typing import Any

import torch

from trials.batching import BatchCollapsed, CannotSplit, oom
from trials.records import Ended, Notice, Progress, Started, Tested
from trials.running.building import build_trainer
from trials.running.endings import ending
from trials.running.parts import Parts, built_in_parts, own_parts
from trials.running.reporting import Reporter, Send, real_metrics
from trials.running.saving import load_weights
from trials.spec import TrialSpec

LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "tokenizers", "peft", "ray")


def train(spec: TrialSpec, send: Send) -> Ended:
    batch_size, ooms = None, 0
    while True:
        ended, batch_size, ooms = _attempt(spec, send, batch_size, ooms)
        if ended is not None:
            return ended
        gc.collect()  # the last attempt's model and optimizer must be gone before the next are built


def test(spec: TrialSpec, send: Send) -> Ended:
    try:
        parts = _parts(spec, for_test=True)
        if parts.test_dataset is not None:
            trainer = build_trainer(spec, parts)
            if spec.splits is None:
                load_weights(trainer, spec.model_dir)
            metrics = real_metrics(trainer.evaluate(parts.test_dataset, metric_key_prefix="test"))
            trainer.end()
            send(Tested({name.removeprefix("test_"): value for name, value in metrics.items()}))
    except Exception as error:
        traceback.print_exc()
        return ending(error, spec)
    return Ended("completed")


def _attempt(
    spec: TrialSpec, send: Send, batch_size: int | None, ooms: int
) -> tuple[Ended | None, int | None, int]:
    """How the trial ended, or else the smaller batch to start over with; and the OOMs so far."""
    trainer: Any = None
    try:
        trainer = _prepare(spec, send, batch_size, ooms)
        trainer.train()
        ended = Ended("completed")
    except Exception as error:
        if isinstance(error, CannotSplit) and spec.memory.on_oom == "shrink":
            smaller = error.rows_that_fit
            send(Notice(f"a batch of {error.batch_size} does not fit, so it starts over with {smaller}"))
            return None, smaller, ooms + trainer.oom_count
        traceback.print_exc()
        if trainer is None and oom.classify(error) is oom.Fault.OUT_OF_MEMORY:
            send(
                Progress(0, 0, 0, 0, ooms + 1, "unverified", {"settled_batch_size": 0, "oom_count": ooms + 1})
            )
            error = BatchCollapsed(0, spec.memory.min_batch_size, None, str(error))
        ended = ending(error, spec)
    if trainer is not None:
        # After a failure the device may not answer, so its memory is not asked for.
        trainer.reporter.report(None if ended.outcome == "failed" else {})
    return ended, None, ooms


def _prepare(spec: TrialSpec, send: Send, batch_size: int | None, ooms: int) -> Any:
    parts = _parts(spec, for_test=False)
    trainer = build_trainer(spec, parts, batch_size)
    trainer.reporter = Reporter(trainer, spec, send, ooms)
    trainer.add_callback(trainer.reporter)
    for notice in parts.notices:
        send(Notice(notice))
    send(Started(trainer.args.per_device_train_batch_size, trainer.args.seed, _facts(spec, trainer)))
    return trainer


def _parts(spec: TrialSpec, for_test: bool) -> Parts:
    return own_parts(spec) if spec.splits is None else built_in_parts(spec, for_test)


def _facts(spec: TrialSpec, trainer: Any) -> dict[str, str]:
    device = trainer.args.device
    facts = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "host": platform.node(),
        "version.python": platform.python_version(),
        **{f"version.{name}": version(name) for name in LIBRARIES},
    }
    if spec.splits is not None:
        facts["data_fingerprint"] = spec.splits.fingerprint
    return facts

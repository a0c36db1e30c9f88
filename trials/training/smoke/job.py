"""Runs a setting's smoke test, and finds the row that is to blame for a failure."""

import bisect
import gc
import shutil
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

from datasets import DatasetDict
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from trials.batching import CannotSplit
from trials.batching.errors import cannot_share
from trials.batching.memory import oom
from trials.data.errors import excerpt
from trials.data.loading import open_split
from trials.errors import InputError
from trials.records import Ended, Notice, Record
from trials.spec import TrialSpec
from trials.storage import Storage
from trials.tasks import is_script
from trials.tasks.models.hub_kernels import asks_for_kernels, default_use_kernels
from trials.training.callbacks.best_model import save_best
from trials.training.callbacks.reporter import Counters, Reporter, check_has_stepped
from trials.training.merging import merge_saved
from trials.training.outcomes import outcome_of_error
from trials.training.script.private_names import set_batch_size
from trials.training.script.running import Script, TrainsTwice
from trials.training.setup.components import TrainerComponents, built_in_components, custom_components
from trials.training.setup.trainer import build_trainer
from trials.training.smoke.evaluations import shortened
from trials.training.smoke.rows import MAX_EXTREMES, Sample, pick

_SPECIAL_TOKENS = ("bos", "eos", "cls", "sep", "mask", "pad")


class Stage(Enum):
    LOADING = "loading the model and the data"
    BUILDING = "building the Trainer"
    STEP = "the first step"
    EVALUATION = "the evaluation"
    SAVING = "saving the model"
    RELOADING = "loading the saved model"
    TEST = "scoring on the test split"


_SPLITS = {Stage.STEP: "train", Stage.EVALUATION: "validation", Stage.TEST: "test"}


@dataclass(frozen=True)
class _Failure:
    stage: Stage
    ended: Ended
    is_explained: bool  # The error is one of the project's own, which says where it is.

    @property
    def is_an_error(self) -> bool:
        """Says whether it is neither an outcome that a trial may have, nor a fault of the machine."""
        return self.ended.outcome == "failed" and self.ended.fault is None

    def told(self, row: str = "") -> Ended:
        if not self.is_an_error:
            return self.ended
        place = "" if self.is_explained and not row else f"{self.stage.value} fails{row}: "
        return Ended("completed" if self.stage is Stage.TEST else "failed", f"{place}{self.ended.reason}")


def smoke_test(spec: TrialSpec, send: Callable[[Record], None]) -> Ended:
    """Returns how a trial would begin. A completed one has a cause if only the test split fails."""
    folder = Path(spec.directory, "smoke")
    memory = replace(spec.memory, min_batch_size=1)
    runs = _Runs(replace(spec, directory=str(folder), storage=Storage(folder), memory=memory))
    try:
        with default_use_kernels(asks_for_kernels(spec.settings)):
            return _diagnose(runs, send)
    finally:
        runs.close()
        shutil.rmtree(folder, ignore_errors=True)


def _diagnose(runs: "_Runs", send: Callable[[Record], None]) -> Ended:
    if (failure := runs.run()) is None:
        return Ended("completed")
    stage = failure.stage
    if not failure.is_an_error or stage is Stage.LOADING:
        return failure.told()

    def recurs(name: str, extremes: int) -> bool:
        again = runs.run({name: extremes})
        return again is not None and again.stage is stage

    row, names = "", [name for name in runs.samples if name.partition(" ")[0] == _SPLITS.get(stage)]
    for name in names:
        if runs.samples[name].extremes and not recurs(name, 0):
            counts = range(1, len(runs.samples[name].extremes) + 1)
            at = bisect.bisect_left(counts, True, key=lambda count: recurs(name, count))
            if at < len(counts):
                row = f" on {runs.describe(name, at)}"
                break
    if runs.spec.splits is not None or (row and stage is Stage.STEP):  # One whole batch may lack the row.
        return failure.told(row)
    # A script may count on whole batches, or on the whole validation set with its references and classes.
    send(Notice(f"on a few rows, {failure.told(row).reason}"))
    confirmed = runs.run(is_whole=True)
    if confirmed is not None and confirmed.stage is Stage.LOADING:  # It cannot be built twice in a process.
        return Ended("interrupted", f"on a few rows, {failure.told(row).reason}")
    if confirmed is None:
        return Ended("completed")
    return failure.told(row) if row and confirmed.stage is stage else confirmed.told()


class _Over(Exception):
    pass


class _Stopper(TrainerCallback):
    """Ends the training early, and keeps a script's callbacks from taking that for a finished run."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop |= state.global_step >= self._max_steps

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        check_has_stepped(state)
        raise _Over


class _Runs:
    """Runs the setting from a new model each time, and on the same rows unless told otherwise."""

    def __init__(self, spec: TrialSpec) -> None:
        self.spec = spec
        self.samples: dict[str, Sample] = {}  # by the split, and after it the name of a set of several
        self._datasets: dict[str, Any] = {}
        self._tokenizer: Any = None
        self._trainer: Any = None
        self._script: Script | None = None
        self._stage = Stage.LOADING

    def close(self) -> None:
        if self._script is not None:
            self._script.close()

    def run(self, extremes: Mapping[str, int] | None = None, is_whole: bool = False) -> _Failure | None:
        """Runs with only so many `extremes` of a sample, or, if `is_whole`, on the data as it is."""
        if self._trainer is not None:
            self._trainer = None
            gc.collect()
        if self._script is not None:
            self._script.free()
        self._stage = Stage.LOADING
        try:
            self._run(extremes or {}, is_whole)
        except (Exception, SystemExit) as error:
            names = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
            stage = Stage.EVALUATION if self._stage is Stage.STEP and "evaluate" in names else self._stage
            stage = Stage.LOADING if isinstance(error, TrainsTwice) else stage  # No row is to blame.
            return _Failure(stage, self._outcome(error), isinstance(error, InputError))
        return None

    def describe(self, name: str, extreme: int) -> str:
        """Names one of a sample's extreme rows, with enough of it to find it in a file."""
        sample, dataset, splits = self.samples[name], self._datasets[name], self.spec.splits
        index = sample.extremes[extreme]
        place = f"row {index + 1:,} of the {name} split"
        try:
            shown = row = (dataset if sample.streamed is None else sample.streamed)[index]
        except Exception:  # That is the row's fault.
            return place
        ids = row.get("input_ids") if isinstance(row, Mapping) else None
        if splits is not None and len(dataset) == splits.rows[name]:
            shown = next(iter(open_split(splits, name)[index].values()))
        elif ids is not None and hasattr(self._tokenizer, "decode"):
            shown = self._tokenizer.decode(ids)
            place = place if splits is None else f"a row of the {name} split"  # It is a sample of the split.
        return f"{place} ({'' if ids is None else f'{len(ids):,} tokens: '}{excerpt(shown)})"

    def _run(self, extremes: Mapping[str, int], is_whole: bool) -> None:
        def few(name: str, dataset: Any) -> Any:
            if isinstance(dataset, dict):
                sets = {key: few(f"{name} {key}", each) for key, each in dataset.items()}
                return DatasetDict(sets) if isinstance(dataset, DatasetDict) else sets
            if is_whole or dataset is None:
                return dataset
            if name not in self.samples:
                ids = (getattr(self._tokenizer, f"{token}_token_id", None) for token in _SPECIAL_TOKENS)
                self.samples[name] = pick(dataset, [each for each in dict.fromkeys(ids) if each is not None])
            self._datasets[name] = dataset
            return self.samples[name].of(dataset, extremes.get(name, MAX_EXTREMES))

        if is_script(self.spec.task):
            self._run_script(few, is_whole)
        else:
            self._run_components(few, is_whole)

    def _run_script(self, few: Callable[[str, Any], Any], is_whole: bool) -> None:
        script = self._script = Script(self.spec)
        trainer = self._trainer = script.start()
        self._tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        self._stage = Stage.BUILDING
        whole = trainer.train_dataset, trainer.eval_dataset
        trainer.train_dataset, trainer.eval_dataset = map(few, ("train", "validation"), whole)
        asked = trainer.args.per_device_train_batch_size
        if not is_whole and "train" in self.samples:
            set_batch_size(trainer, min(asked, len(self.samples["train"].ordinary)))
        self._stage = Stage.STEP
        self._train(trainer, is_whole, asked)
        self._stage = Stage.SAVING
        save_best(trainer, self.spec, 0.0)
        trainer.train_dataset, trainer.eval_dataset = whole
        script.look_ahead(shortened)
        trainer.end()

    def _run_components(self, few: Callable[[str, Any], Any], is_whole: bool) -> None:
        spec = self.spec
        components = custom_components(spec) if spec.splits is None else built_in_components(spec, False)
        keywords = components.keywords
        collators = getattr(keywords.get("data_collator"), "tokenizer", None)
        self._tokenizer = keywords.get("processing_class") or collators
        self._stage = Stage.BUILDING
        keywords["train_dataset"] = few("train", keywords["train_dataset"])
        keywords["eval_dataset"] = few("validation", keywords["eval_dataset"])
        trainer = self._trainer = build_trainer(
            spec, components, None if is_whole else self._batch_size(components)
        )
        self._stage = Stage.STEP
        asked = spec.settings.get("training.batch_size") or trainer.args.per_device_train_batch_size
        self._train(trainer, is_whole, asked)
        self._stage = Stage.SAVING
        save_best(trainer, spec, 0.0)
        if spec.splits is not None:
            merge_saved(spec)
            self._stage = Stage.RELOADING
            components = built_in_components(spec, True)
        self._stage = Stage.TEST
        if components.test_dataset is not None:
            trainer.evaluate(few("test", components.test_dataset), metric_key_prefix="test")
        trainer.end()

    def _batch_size(self, components: TrainerComponents) -> int | None:
        """Returns a batch size no larger than the sample, which the probes would repeat to fill a batch."""
        if components.settings is not None and components.settings.was_read("training.batch_size"):
            return None
        base, rows = components.base_arguments, len(self.samples["train"].ordinary)
        scripts = base.get("per_device_train_batch_size", rows) * base.get("gradient_accumulation_steps", 1)
        return min(self.spec.settings.get("training.batch_size") or scripts, rows)

    def _train(self, trainer: Any, is_whole: bool, asked: int) -> None:
        if trainer.args.dataloader_drop_last and not is_whole:
            self._check_full_batches(asked, trainer.args)
            trainer.args.dataloader_drop_last = False  # The few rows would be dropped.
        trainer.reporter = Reporter(trainer, self.spec, lambda record: None, False, Counters(), None)
        trainer.add_callback(trainer.reporter)
        # A batch that is smaller than the sample takes several steps to see it all.
        trainer.callback_handler.callbacks.insert(0, _Stopper(1 if is_whole else MAX_EXTREMES + 1))
        try:
            (self._script or trainer).train()
        except _Over:
            trainer.reporter = None
        if (
            self.spec.workers > 1
            and trainer.exactness == "unsplittable"
            and not self.spec.memory.allow_inexact
        ):
            raise InputError(f"resources.workers: {cannot_share('its rows depend on each other')}")

    def _check_full_batches(self, asked: int, args: Any) -> None:
        for name, size in (("train", asked), ("validation", args.eval_batch_size)):
            if has_length(rows := self._datasets.get(name)) and len(rows) < size:
                raise InputError(
                    f"training.dataloader_drop_last: it drops all {len(rows):,} rows of the {name} split, "
                    f"which do not fill a batch of {size}. Turn it off, or lower that batch size"
                )

    def _outcome(self, error: Exception | SystemExit) -> Ended:
        ended = outcome_of_error(error, self.spec)
        if ended.outcome != "failed" or ended.fault is not None:
            return ended
        if isinstance(error, CannotSplit) or oom.classify(error) is oom.ErrorKind.OUT_OF_MEMORY:
            return replace(ended, outcome="collapsed")
        # Metrics and sampling raise errors of their own on what a diverged model gives.
        has_stepped = self._trainer is not None and self._trainer.state.global_step > 0
        if has_stepped and not all(each.isfinite().all() for each in self._trainer.model.parameters()):
            return replace(ended, outcome="diverged")
        return ended

"""Runs smoke tests on the head node's CPU, without Ray. Each has a process of its own, as a trial has."""

import contextlib
import functools
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModel

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.ledger.state import Attempt, Trial
from orchestrator.preflight.inputs import Inputs, at_commit
from orchestrator.schedulers.time_budget import TimeBudget
from orchestrator.sweep.smoke.controller import SmokeController
from orchestrator.sweep.smoke.settings import Changes, changed
from trials.batching.memory.host_ram import free_ram
from trials.records import Ended, Record
from trials.script_values import script_values
from trials.spec import Assignment, Settings, TrialSpec
from trials.storage import Storage
from trials.training.script.isolation.environment import library_variables
from trials.worker.input_staging import INPUTS, MARKER, node_folder
from trials.worker.process import TrialProcess
from trials.worker.stalls.ending import stalled

MAX_SECONDS, POLL_SECONDS, MAX_THREADS = 300, 0.05, 8
# The kernel must never have to choose between the test and the driver, or the cluster's own processes.
SHARE_OF_FREE_RAM = 0.5
BYTES_PER_PARAMETER = 16  # The weights, the gradients and Adam's two moments are in 32 bits.
MAX_TINY_PARAMETERS = 10_000_000  # Such a model gains nothing from threads.
_NAMES_A_MODEL = re.compile(
    r"(^|[._-])(model([._-](name|id|path|name_or_path|checkpoint))?|checkpoint)$", re.I
)
TOO_LARGE = Ended("collapsed", "it is too large for this machine")


class HeadNode:
    def __init__(self, loaded: LoadedConfig, inputs: Inputs, scratch: Path) -> None:
        self._loaded = loaded
        self._inputs = inputs
        self._scratch = scratch
        self._budget = free_ram() * SHARE_OF_FREE_RAM
        budget = TimeBudget(loaded.config.search.max_minutes)
        self._deadline = time.monotonic() + min(MAX_SECONDS, budget.smoke_test_seconds)

    def holds(self, settings: Settings) -> bool:
        return self.count_parameters(settings) * BYTES_PER_PARAMETER < self._budget

    def count_parameters(self, settings: Settings) -> int:
        """Returns the size of the model that the settings name without fetching its weights, or else 0."""
        names, folder = [settings.get("model.name")], self._loaded.path.parent
        if self._loaded.catalog.script:
            named = (
                str(each) for name, each in script_values(settings["script"]) if _NAMES_A_MODEL.search(name)
            )
            names = [str(folder / each) if os.path.isdir(folder / each) else each for each in named]  # noqa: PTH112
        revision = str(settings.get("model.revision") or "main")
        return max((_count_parameters(name, revision) for name in names if isinstance(name, str)), default=0)

    def run(self, settings: dict[str, Params], changes: Callable[[Settings], Changes]) -> dict[str, Ended]:
        restarts = min(self._loaded.config.recovery.max_restarts, 1)
        controller = SmokeController(settings, 1, restarts, self._deadline - time.monotonic())
        with self._storage() as storage:
            while attempt := controller.next_attempt():
                spec = self._spec(attempt.trial, changes, storage)
                variables = library_variables(spec)  # A fork's libraries have read the driver's.
                with contextlib.closing(TrialProcess(bool(variables), variables)) as process:
                    self._follow(process, controller, attempt, spec)
        return controller.results

    @contextlib.contextmanager
    def _storage(self) -> Iterator[Storage]:
        with TemporaryDirectory(dir=self._scratch) as folder:
            storage = Storage(Path(folder))
            (storage.root / INPUTS).mkdir()
            (storage.root / INPUTS / MARKER).touch()
            try:
                yield storage
            finally:  # What a script has written beside itself goes with the snapshot's mirror.
                shutil.rmtree(node_folder(storage), ignore_errors=True)

    def _spec(self, trial: Trial, changes: Callable[[Settings], Changes], storage: Storage) -> TrialSpec:
        loaded, config, inputs = self._loaded, self._loaded.config, self._inputs
        settings = loaded.settings(trial.params)
        settings = at_commit(settings, inputs.commit_of(settings))
        return TrialSpec(
            task=config.task,
            settings=changed(settings, changes(settings)),
            splits=inputs.splits(trial.params),
            metric=config.metric.name,
            goal=config.metric.goal,
            directory=str(storage.root / trial.id),
            code_folder=str(loaded.path.parent),
            # The limit is for the workers' devices, and a collapse would hide what fails after it.
            memory=replace(loaded.memory(), limit_bytes=None, max_micro_batch=trial.max_micro_batch),
            cpus=min(torch.get_num_threads(), MAX_THREADS)
            if self.count_parameters(settings) > MAX_TINY_PARAMETERS
            else 1,
            workers=config.resources.workers,
            stall_seconds=config.recovery.stall_seconds or math.inf,
            storage=storage,
            snapshot=str(inputs.snapshot.directory) if loaded.catalog.custom_trainer else None,
        )

    def _follow(
        self, process: TrialProcess, controller: SmokeController, attempt: Attempt, spec: TrialSpec
    ) -> None:
        watched = psutil.Process(process.pid)
        ceiling = _own_bytes(watched) + self._budget  # It begins with the imports that it was forked from.
        records: list[Record] = []
        process.begin(Assignment(attempt.job, spec))
        try:
            while controller.on_records(attempt, records):
                records = process.next_records(POLL_SECONDS) or [TOO_LARGE] * (_own_bytes(watched) > ceiling)
                if not records and process.watchdog.is_stalled():
                    records = [stalled(spec, process.watchdog.stacks())]
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                watched.kill()  # It has nothing to save.


def _own_bytes(process: psutil.Process) -> int:
    """Returns a process's resident memory, less the mapped files, which the kernel can drop."""
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - getattr(memory, "shared", 0)


@functools.cache
def _count_parameters(name: str, revision: str) -> int:
    # A script's bare name may be its own word for a model, which the Hub need not be asked about.
    options: dict[str, Any] = {"revision": revision, "local_files_only": "/" not in name}
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
        with torch.device("meta"):
            return AutoModel.from_config(config, trust_remote_code=False).num_parameters()
    except Exception:  # The test's memory is watched in any case.
        return 0

"""Runs a sweep's smoke tests where each can run, and says what comes of them."""

import contextlib
import itertools
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from orchestrator.cluster.embedded.node import cluster_address
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.config.schema.sections import SearchConfig
from orchestrator.preflight.inputs import Inputs
from orchestrator.report.terminal import Terminal
from orchestrator.schedulers.time_budget import TimeBudget
from orchestrator.search.samplers import make_sampler
from orchestrator.signals import Signals
from orchestrator.sweep.smoke.blame import Finding, failure_messages
from orchestrator.sweep.smoke.controller import SmokeController
from orchestrator.sweep.smoke.head_node import TOO_LARGE, HeadNode
from orchestrator.sweep.smoke.settings import MAX_SETTINGS, Changes, distinct_settings, suspects, without_gpu
from trials.errors import InputError, SettingError
from trials.records import Ended
from trials.spec import LOG, Settings

if TYPE_CHECKING:  # They import Ray, which a small model does without.
    from orchestrator.cluster.artifacts import ArtifactStore
    from orchestrator.cluster.session import ClusterSession

# A larger model is slow on a CPU, so it goes to a worker if that may be faster.
MAX_SMALL_PARAMETERS = 200_000_000
SECONDS_ON_WORKERS = 1200
MAX_MESSAGES, RANDOM_SETTINGS = 5, 2


class SmokeTest:
    """Tries the settings on the head node, and then on the workers those that it could not settle.

    The step that settles the last one raises InputError if none runs, or, with `is_strict`, if any fails.
    """

    def __init__(
        self, loaded: LoadedConfig, inputs: Inputs, terminal: Terminal, is_strict: bool = False
    ) -> None:
        self._loaded = loaded
        self._inputs = inputs
        self._terminal = terminal
        self._is_strict = is_strict
        self._findings: dict[str, Finding] = {}
        self._total = 0  # This also counts the distinct settings beyond the limit.
        self.left: dict[str, Params] = {}  # for the workers

    @property
    def tally(self) -> str:
        ran = sum(each.runs for each in self._findings.values())
        return f"{ran} of {self._total} distinct settings took a step, an evaluation and a save"

    def run_here(self, scratch: Path) -> None:
        distinct = distinct_settings(self._loaded)
        self._head = HeadNode(self._loaded, self._inputs, scratch)
        if os.isatty(2):
            self._terminal.say("Trying each distinct setting on a few rows")
        self._total, self._findings = len(distinct), self._try_here(distinct[:MAX_SETTINGS])
        self.left = {name: each.params for name, each in self._findings.items() if self._needs_a_worker(each)}
        if not self.left:
            self._conclude()

    def run_on_workers(self, session: "ClusterSession", store: "ArtifactStore", signals: Signals) -> None:
        if not self.left:
            return
        try:
            self._try_on_workers(session, signals)
        finally:
            with contextlib.suppress(OSError):
                for name in self.left:
                    store.storage.discard(store.trial(name) / LOG)
                    store.storage.discard(store.trial(name))
        self._conclude()

    def run_without_a_sweep(self, scratch: Path, signals: Signals) -> None:
        self.run_here(scratch)
        if not self.left:
            return
        from orchestrator.sweep.scratch_session import scratch_session

        try:
            with scratch_session(self._loaded, self._terminal, list(self.left), self._inputs) as session:
                self._try_on_workers(session, signals)
        except SettingError as error:  # The head node's findings stand, if it has any.
            if any(each.here == TOO_LARGE for each in self._findings.values()):
                problem = f"the model must be tried on a worker, but {error.problem}"
                raise SettingError(error.key, problem) from None
            self._terminal.warn(str(self._loaded.error(error.key, f"no worker was tried: {error.problem}")))
        self._conclude()

    def _try_here(self, settings: list[Params], changes: Changes | None = None) -> dict[str, Finding]:
        named = {f"smoke-{number}": params for number, params in enumerate(settings, start=1)}
        small = {name: params for name, params in named.items() if self._is_small(params)}
        results = dict.fromkeys(named, TOO_LARGE)
        results |= self._head.run(small, lambda each: {**self._on_the_cpu(each), **(changes or {})})
        return {name: Finding(named[name], ended, ended) for name, ended in results.items()}

    def _try_on_workers(self, session: "ClusterSession", signals: Signals) -> None:
        from orchestrator.sweep.scratch_session import run_to_the_end

        config = self._loaded.config
        self._terminal.say(f"Trying {len(self.left)} of {self._total} distinct settings on a worker")
        tiers, restarts = 1 + len(config.resources.tiers), config.recovery.max_restarts
        seconds = min(SECONDS_ON_WORKERS, TimeBudget(config.search.max_minutes).smoke_test_seconds)
        controller = SmokeController(self.left, tiers, restarts, seconds)
        run_to_the_end(controller, session, signals, self._terminal)
        for name, ended in controller.results.items():
            finding = self._findings[name]
            finding.ended = ended
            # An index out of range is a bare assert on a GPU. The CPU's error has the cause and the row.
            is_assert = "device-side assert" in (ended.cause or "")
            is_open = not (finding.runs or finding.fails)
            if finding.here.outcome == "failed" and (is_assert or (is_open and self._is_strict)):
                finding.ended = finding.here

    @cached_property
    def _has_other_devices(self) -> bool:
        """Says whether the trials run anywhere but on this machine's CPU."""
        config = self._loaded.config
        if config.resources.gpus != 0 and torch.accelerator.is_available():
            return True
        return cluster_address(config.ray.address) is not None

    def _is_small(self, params: Params) -> bool:
        settings = self._loaded.settings(params)
        is_slow = self._head.count_parameters(settings) > MAX_SMALL_PARAMETERS and self._has_other_devices
        return self._head.holds(settings) and not is_slow

    def _on_the_cpu(self, settings: Settings) -> Changes:
        changes, gpus = without_gpu(settings), self._loaded.config.resources.gpus
        return changes if changes and (self._has_other_devices if gpus in (None, "auto") else gpus) else {}

    def _needs_a_worker(self, finding: Finding) -> bool:
        is_settled = finding.runs and not self._on_the_cpu(self._loaded.settings(finding.params))
        return finding.here == TOO_LARGE or (not is_settled and self._has_other_devices)

    def _conclude(self) -> None:
        findings = list(self._findings.values())
        messages = failure_messages(self._loaded, findings, self._change_that_runs)
        failures = list(dict.fromkeys(itertools.islice(messages, MAX_MESSAGES)))
        if failures and (self._is_strict or self._is_hopeless(findings)):
            raise InputError("\n".join(failures))
        for each in findings:
            if self._is_strict and each.ended.fault == "setup":  # A sweep's first trial stops it with this.
                raise InputError(f"{self._loaded.path}: {each.ended.reason}")
        for warning in [*failures, *self._gaps(findings)[:MAX_MESSAGES]]:
            self._terminal.warn(warning)

    def _is_hopeless(self, findings: list[Finding]) -> bool:
        """Says whether every setting has failed, and a few from inside the ranges fail too."""
        if any(each.ended.outcome != "failed" for each in findings):
            return False
        space, tried = self._loaded.config.parameters, [each.params for each in findings]
        sampler = make_sampler(SearchConfig.model_construct(method="random"), space, "")
        drawn = (sampler.sample([], seed, 0) or {} for seed in range(RANDOM_SETTINGS))
        # The head node says nothing of what fails only on a worker.
        others = [each for each in drawn if each not in tried and findings[0].here.outcome == "failed"]
        return not any(each.has_trained for each in self._try_here(others).values())

    def _change_that_runs(self, finding: Finding) -> Changes:
        settings = self._loaded.settings(finding.params)
        if finding.here.outcome != "failed":
            return self._on_the_cpu(settings) if finding.here == Ended("completed") else {}
        for change in suspects(settings, self._loaded.catalog):
            if all(each.runs for each in self._try_here([finding.params], change).values()):
                return change
        return {}

    def _gaps(self, findings: list[Finding]) -> list[str]:
        """Returns a warning for each reason for which settings have not been tried."""
        loaded = self._loaded
        causes = [str(each.ended.cause) for each in findings if not (each.runs or each.fails)]
        causes += [f"the smoke test tries at most {MAX_SETTINGS}"] * (self._total - len(findings))
        gaps = [
            f"{loaded.path.name}: {causes.count(cause)} of {self._total} distinct settings have not been "
            f"seen to run: {loaded.redact(cause)}"
            for cause in dict.fromkeys(causes)
        ]
        keys = sorted({key for each in findings for key in self._on_the_cpu(loaded.settings(each.params))})
        if keys and not self._has_other_devices:
            gaps += [str(loaded.error(key, "this machine has no GPU to try it on")) for key in keys]
        return gaps

"""Runs a sweep's smoke tests where each can run, and says what comes of them."""

import contextlib
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.config.schema.sections import SearchConfig
from orchestrator.config.uris import redact_text
from orchestrator.preflight.inputs import Inputs
from orchestrator.report.formatting import param_value
from orchestrator.report.terminal import Terminal
from orchestrator.search.samplers import make_sampler
from orchestrator.signals import Signals
from orchestrator.sweep.smoke.blame import blamed_values, has
from orchestrator.sweep.smoke.controller import SmokeController
from orchestrator.sweep.smoke.head_node import TOO_LARGE, HeadNode, count_parameters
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
        self._settings: dict[str, Params] = {}
        self._results: dict[str, Ended] = {}
        self.left: dict[str, Params] = {}  # for the workers
        self._untried = 0

    @property
    def tally(self) -> str:
        ran = sum(map(_runs, self._results.values()))
        total = len(self._settings) + self._untried
        return f"{ran} of {total} distinct settings took a step, an evaluation and a save"

    def run_here(self, scratch: Path) -> None:
        loaded = self._loaded
        distinct = distinct_settings(loaded.config.parameters, loaded.catalog)
        self._settings = {f"smoke-{at}": params for at, params in enumerate(distinct[:MAX_SETTINGS], start=1)}
        self._untried = len(distinct) - len(self._settings)
        self._head = HeadNode(loaded, self._inputs, scratch)
        if os.isatty(2):
            self._terminal.say("Trying each distinct setting on a few rows")
        small = {name: params for name, params in self._settings.items() if self._is_small(params)}
        self._results = dict.fromkeys(self._settings, TOO_LARGE) | self._head.run(small, self._on_the_cpu)
        self.left = {name: params for name, params in self._settings.items() if self._needs_a_worker(name)}
        if not self.left:
            self._conclude()

    def run_on_workers(self, session: "ClusterSession", store: "ArtifactStore", signals: Signals) -> None:
        if not self.left:
            return
        names = list(self.left)
        try:
            self._run_on(session, signals)
        finally:
            with contextlib.suppress(OSError):
                for name in names:
                    store.storage.discard(store.trial(name) / LOG)
                    store.storage.discard(store.trial(name))
        self._conclude()

    def run_without_a_sweep(self, scratch: Path, signals: Signals) -> None:
        self.run_here(scratch)
        if not self.left:
            return
        from orchestrator.sweep.scratch_session import scratch_session

        try:
            with scratch_session(self._loaded, self._terminal, list(self.left), is_checked=True) as session:
                self._run_on(session, signals)
        except SettingError as error:  # The head node's findings stand, if it has any.
            if TOO_LARGE in self._results.values():
                raise SettingError(
                    error.key, f"the model must be tried on a worker, but {error.problem}"
                ) from None
            self._terminal.warn(str(self._loaded.error(error.key, f"no worker was tried: {error.problem}")))
        self._conclude()

    def _run_on(self, session: "ClusterSession", signals: Signals) -> None:
        from orchestrator.sweep.scratch_session import run_to_the_end

        config = self._loaded.config
        self._terminal.say(f"Trying {len(self.left)} of the settings on a worker")
        tiers, restarts = 1 + len(config.resources.tiers), config.recovery.max_restarts
        controller = SmokeController(self.left, tiers, restarts, SECONDS_ON_WORKERS)
        run_to_the_end(controller, session, signals, self._terminal)
        for name, ended in controller.results.items():
            # An index out of range is a bare assert on a GPU. The CPU's error has the cause and the row.
            is_assert = "device-side assert" in (ended.cause or "")
            if not (is_assert and self._results[name].outcome == "failed"):
                self._results[name] = ended
        self.left = {}

    @cached_property
    def _has_other_devices(self) -> bool:
        """Says whether the trials run anywhere but on this machine's CPU."""
        config = self._loaded.config
        if config.resources.gpus != 0 and torch.accelerator.is_available():
            return True
        if address := config.ray.address or os.environ.get("RAY_ADDRESS"):
            return address != "local"
        from orchestrator.cluster.private_ray import cluster_on_this_node

        return cluster_on_this_node() is not None

    def _is_small(self, params: Params) -> bool:
        settings = self._loaded.settings(params)
        is_slow = count_parameters(settings) > MAX_SMALL_PARAMETERS and self._has_other_devices
        return self._head.holds(settings) and not is_slow

    def _on_the_cpu(self, settings: Settings) -> Changes:
        changes, gpus = without_gpu(settings), self._loaded.config.resources.gpus
        return changes if changes and (gpus or (gpus is None and self._has_other_devices)) else {}

    def _needs_a_worker(self, name: str) -> bool:
        ended, settings = self._results[name], self._loaded.settings(self._settings[name])
        is_settled = _runs(ended) and not _fails(ended) and not self._on_the_cpu(settings)
        return ended == TOO_LARGE or (not is_settled and self._has_other_devices)

    def _conclude(self) -> None:
        results = [(self._settings[name], ended) for name, ended in self._results.items()]
        failures = self._failures(results)
        if failures and (self._is_strict or self._is_hopeless()):
            raise InputError("\n".join(failures))
        for warning in [*failures, *self._gaps(results)]:
            self._terminal.warn(warning)

    def _is_hopeless(self) -> bool:
        """Says whether every setting has failed, and a few from inside the ranges fail too."""
        if any(ended.outcome != "failed" for ended in self._results.values()):
            return False
        config = self._loaded.config
        sampler = make_sampler(SearchConfig.model_construct(method="random"), config.parameters, "")
        drawn = (sampler.sample([], seed, 0) or {} for seed in range(RANDOM_SETTINGS))
        others = {
            f"random-{at}": params
            for at, params in enumerate(drawn)
            if params not in self._settings.values() and self._is_small(params)
        }
        return not any(map(_runs, self._head.run(others, self._on_the_cpu).values()))

    def _gaps(self, results: list[tuple[Params, Ended]]) -> list[str]:
        """Returns a warning for each kind of thing that has not been tried."""
        causes = [ended.cause for _, ended in results if not (_runs(ended) or _fails(ended))]
        causes += [f"the smoke test tries at most {MAX_SETTINGS}"] * self._untried
        total = len(results) + self._untried
        found = [
            f"{self._loaded.path.name}: {causes.count(cause)} of {total} distinct settings have not been "
            f"seen to run: {redact_text(str(cause))}"
            for cause in dict.fromkeys(causes)
        ]
        keys = {key for params, _ in results for key in self._on_the_cpu(self._loaded.settings(params))}
        if keys and not self._has_other_devices:
            found += [
                str(self._loaded.error(key, "this machine has no GPU to try it on")) for key in sorted(keys)
            ]
        return found[:MAX_MESSAGES]

    def _failures(self, results: list[tuple[Params, Ended]]) -> list[str]:
        """Returns a message for each value that is to blame, or where none is, for each cause."""
        failing = [(params, ended) for params, ended in results if _fails(ended)]
        running = [params for params, ended in results if _runs(ended) and not _fails(ended)]
        messages: list[str] = []
        while failing and len(messages) < MAX_MESSAGES:
            params, ended = failing[0]
            blamed = blamed_values(params, [each for each, _ in failing], running)
            if blamed:
                failing = [each for each in failing if not has(each[0], blamed)]
            else:
                alike = [each for each, other in failing if other.cause == ended.cause]
                rest = [each for each, _ in results if each not in alike]
                failing = [each for each in failing if each[0] not in alike]
                blamed = blamed_values(params, alike, rest)
            messages.append(self._message(params, ended, blamed, has_a_culprit=bool(running)))
        return list(dict.fromkeys(messages))

    def _message(self, params: Params, ended: Ended, blamed: Params, has_a_culprit: bool) -> str:
        cause = redact_text(str(ended.reason))
        key, _, problem = cause.partition(": ")
        if self._is_a_key(key):
            cause = problem
        elif not has_a_culprit and (change := self._change_that_runs(params)):
            ((key, value),) = change.items()
            cause = f"{cause.rstrip('.')}. It runs {'without this key' if value is None else f'at {value}'}"
        else:
            key = next(iter(blamed), "task")
        values = " and ".join(f"{name}={redact_text(param_value(value))}" for name, value in blamed.items())
        return str(self._loaded.error(key, f"with {values}, {cause}" if values else cause))

    def _is_a_key(self, text: str) -> bool:
        try:
            self._loaded.catalog.find(text)
        except ValueError:
            return False
        return " " not in text

    def _change_that_runs(self, params: Params) -> Changes | None:
        if not self._is_small(params):
            return None
        for change in suspects(self._loaded.settings(params), self._loaded.catalog):
            results = self._head.run({"smoke": params}, lambda each: {**self._on_the_cpu(each), **change})  # noqa: B023
            if results["smoke"] == Ended("completed"):
                return change
        return None


def _runs(ended: Ended) -> bool:
    return ended.outcome in ("completed", "diverged")


def _fails(ended: Ended) -> bool:
    """Says whether it has an error. A completed one has it only on the test split."""
    return ended.outcome == "failed" or (ended.outcome == "completed" and ended.cause is not None)

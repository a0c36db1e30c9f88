"""Runs the dry run behind `plan`: each setting that affects memory takes a few steps on a real device."""

import itertools
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from orchestrator.cluster.placement.pool import most_trials_per_gpu
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.catalog import Catalog
from orchestrator.config.schema.links import followers
from orchestrator.config.schema.script_names import trainer_name
from orchestrator.config.schema.search_space import Choice, Params, Space, corners, extremes, grid, grid_size
from orchestrator.config.schema.sections import SearchConfig
from orchestrator.ledger.events import TrialRequeued
from orchestrator.ledger.state import Attempt, Trial
from orchestrator.report.formatting import short_params
from orchestrator.report.terminal import Terminal
from orchestrator.schedulers.base import Scheduler
from orchestrator.schedulers.retry_policy import retry_or_end
from orchestrator.signals import Signals
from orchestrator.sweep.controller import sampler_and_scheduler
from orchestrator.sweep.scratch_session import run_to_the_end, scratch_session
from trials.records import DeviceUsed, Ended, Progress, Record, Started, Timed
from trials.spec import Affects

FORMAT = 1
MAX_SETTINGS = 48
_LENGTH_KEYS = ("training.num_train_epochs", "training.max_steps")


def settings_to_probe(loaded: LoadedConfig) -> list[Params]:
    """Returns each combination of the keys that affect memory or time, or if too many, the corners.

    A range counts as its two bounds.
    """
    parameters = loaded.config.parameters
    deciding = {key for space in parameters.values() for key in space.when}
    reduced = {
        key: Choice(extremes(space)[: None if key in deciding or is_probed(key, loaded) else 1], space.when)
        for key, space in parameters.items()
    }
    settings = grid(reduced) if grid_size(reduced) <= MAX_SETTINGS else corners(reduced, MAX_SETTINGS)
    return list(itertools.islice(settings, MAX_SETTINGS))


def is_probed(key: str, loaded: LoadedConfig) -> bool:
    return any(_affects_cost(each, loaded.catalog) for each in (key, *followers(key, loaded.links)))


def _affects_cost(key: str, catalog: Catalog) -> bool:
    is_length = key in _LENGTH_KEYS or f"training.{trainer_name(key)}" in _LENGTH_KEYS
    return Affects.MEMORY in catalog.affects(key) or key == "training.batch_size" or is_length


@dataclass
class Finding:
    params: Params
    outcome: str = "failed"  # fits, splits, shrinks, collapses or failed
    reason: str | None = None
    tier: int = 0
    batch_size: int | None = None
    settled_batch_size: int | None = None
    was_rescued: bool = False
    peak_memory_mb: float | None = None
    examples_per_second: float | None = None
    seconds: float | None = None  # of a whole trial's steps
    needed_gpu_share: float | None = None
    trials_per_gpu: int | None = None  # at most, under `resources.gpus: auto`


class DryRunController:
    def __init__(self, loaded: LoadedConfig, terminal: Terminal) -> None:
        self._resources = loaded.config.resources
        self._max_restarts = loaded.config.recovery.max_restarts
        self._terminal = terminal
        settings = map(loaded.with_links, settings_to_probe(loaded))
        self._queue = deque(Trial(f"{number:03}", params) for number, params in enumerate(settings, start=1))
        self.findings = {
            trial.id: Finding({key: each for key, each in trial.params.items() if is_probed(key, loaded)})
            for trial in self._queue
        }
        self._shrunk: set[str] = set()
        self.stopping: tuple[str, str] | None = None

    def next_attempt(self) -> Attempt | None:
        return Attempt(self._queue.popleft(), "dry_run") if self._queue and not self.stopping else None

    def stop(self, status: str, reason: str) -> None:
        self.stopping = status, reason

    def on_records(self, attempt: Attempt, records: Sequence[Record]) -> bool:
        trial = attempt.trial
        finding = self.findings[trial.id]
        for record in records:
            if isinstance(record, Started):
                if finding.batch_size and record.batch_size < finding.batch_size:
                    self._shrunk.add(trial.id)
                finding.batch_size = trial.batch_size = record.batch_size
            elif isinstance(record, Progress):
                finding.settled_batch_size = trial.settled_batch_size = record.settled_batch_size
                finding.was_rescued = record.was_rescued
                finding.peak_memory_mb = record.metrics.get("peak_memory_mb", finding.peak_memory_mb)
            elif isinstance(record, DeviceUsed):
                finding.needed_gpu_share = record.needed_share or finding.needed_gpu_share
            elif isinstance(record, Timed):
                finding.examples_per_second, finding.seconds = record.examples_per_second, record.seconds
            elif isinstance(record, Ended):
                self._end(trial, finding, record)
                return False
        return True

    def _end(self, trial: Trial, finding: Finding, ended: Ended) -> None:
        decision = retry_or_end(trial, ended, 1 + len(self._resources.tiers), self._max_restarts)
        if isinstance(decision, TrialRequeued):
            trial.tier, trial.restarts = decision.tier, decision.restarts
            trial.max_micro_batch = decision.max_micro_batch
            self._queue.append(trial)
            return
        finding.tier = trial.tier
        finding.reason = replace(decision, measured_by=None).reason  # A plan shows no trial ids.
        if decision.outcome == "completed":
            is_whole = (trial.settled_batch_size or 0) * self._resources.workers >= (trial.batch_size or 0)
            finding.outcome = "shrinks" if trial.id in self._shrunk else "fits" if is_whole else "splits"
        elif decision.outcome == "collapsed":
            finding.outcome = "collapses"
        self._terminal.say(f"{short_params(finding.params) or 'the fixed settings'}: {finding.outcome}")


def make_plan(loaded: LoadedConfig, terminal: Terminal, signals: Signals) -> dict[str, Any]:
    config, search = loaded.config, loaded.config.search
    _, scheduler = sampler_and_scheduler(loaded)
    controller = DryRunController(loaded, terminal)
    with scratch_session(loaded, terminal, list(controller.findings)) as session:
        terminal.say(f"Probing {len(controller.findings)} settings")
        run_to_the_end(controller, session, signals, terminal)
        slots = session.slots()
        for each in controller.findings.values():
            each.reason = each.reason and loaded.redact(each.reason)
            if session.shares_gpus and each.needed_gpu_share and each.seconds is not None:
                need = 1 if each.tier else each.needed_gpu_share
                fit = most_trials_per_gpu(need, session.tiers[0], session.nodes().values())
                each.trials_per_gpu = min(fit, session.max_concurrent or fit)
    findings, trials = list(controller.findings.values()), trial_limit(search, config.parameters)
    return {
        "format": FORMAT,
        "name": config.name,
        "settings": [asdict(each) for each in findings],
        "trials": trials,
        "trials_at_once": min(slots, trials),
        "scheduler": config.scheduler.type,
        "stops_trials_early": type(scheduler).should_stop is not Scheduler.should_stop,
        "expected_seconds": expected_seconds(findings, trials, slots, search.max_minutes),
    }


def trial_limit(search: SearchConfig, parameters: Space) -> int:
    searched = int(min(search.max_trials, grid_size(parameters)))
    return searched + min(search.finalists, searched) * (search.finalist_seeds - 1)


def expected_seconds(
    findings: Sequence[Finding], trials: int, slots: int, max_minutes: float | None
) -> float | None:
    """Estimates the training time, if each setting is sampled equally often and no trial stops early."""
    if any(each.seconds is None and each.outcome in ("fits", "splits", "shrinks") for each in findings):
        return None
    seconds = [each.seconds or 0 for each in findings]
    total = max(statistics.fmean(seconds) * trials / slots, max(seconds))
    return min(total, max_minutes * 60) if max_minutes else total

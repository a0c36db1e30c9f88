"""Turns the ledger's events into changes to MLflow runs. It calls nothing itself."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.dotted_keys import flatten
from orchestrator.config.fingerprint import values_affecting
from orchestrator.config.schema.catalog import Catalog
from orchestrator.ledger import events
from orchestrator.ledger.caveats import caveats, trial_caveats
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.tracking.names import Keys
from trials.records import (
    Caveat,
    DeviceUsed,
    Evaluated,
    Notice,
    Progress,
    Rejected,
    Saving,
    Started,
    Stored,
    Tested,
    Working,
)
from trials.spec import Affects

PARENT = ""  # in place of a trial's id
MAX_VALUE_LENGTH = 5000
WINNER = "winner"
_WINNER_TAGS = {WINNER: "true", "mlflow.runColor": "#e6a800"}
_STATUS = {"completed": "FINISHED", "failed": "FAILED"}
# MLflow's UI cannot sort by a tag, so a final outcome is also a metric: its place here.
OUTCOME_ORDER = ("completed", "stopped_early", "collapsed", "diverged", "failed")
# These describe the present, so a restarted trial logs them even while it repeats old steps.
_SIZES = ("batch_size", "settled_batch_size", "oom_count", "peak_memory_mb")


@dataclass
class RunChange:
    metrics: list[tuple[str, float, int, int]] = field(default_factory=list)  # key, value, time, step
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    status: str | None = None
    time: int = 0  # of the last event, in milliseconds


@dataclass
class _StepCounter:
    """Keeps a run's steps from going backwards."""

    offset: int = 0  # the examples seen before the trial started over with a smaller batch
    reached: int = 0
    shrinks: int = 0
    logged: dict[str, int] = field(default_factory=dict)


class RunUpdateBuilder:
    def __init__(self) -> None:
        self.state = SweepState()
        self.pending: dict[str, RunChange] = {}
        self.created_at: dict[str, int] = {}
        self._steps: dict[str, _StepCounter] = defaultdict(_StepCounter)
        self._notices: dict[str, list[str]] = {}
        self._metric_keys, self._param_keys = Keys(), Keys()
        self._marked: str | None = None  # the trial whose run has the winner's tags

    def take(self, event: events.Event) -> None:
        self.state.apply(event)
        if not _changes_a_run(event):
            return
        run = event.trial if isinstance(event, events.TrialEvent) else PARENT
        change = self.pending.setdefault(run, RunChange())
        change.time = int(event.time * 1000)
        self.created_at.setdefault(run, change.time)
        if isinstance(event, events.TrialEvent):
            self._take_for_trial(event, change)
        else:
            self._take_for_sweep(event, change)

    def _take_for_sweep(self, event: events.Event, change: RunChange) -> None:
        state = self.state
        if isinstance(event, events.SweepStarted):
            # A param can never be rewritten, so only keys that a resume cannot change are params.
            of_trials = Catalog(state.config["task"]).sweepable_sections
            of_sweep = {name: each for name, each in state.config.items() if name not in of_trials}
            if change.time == self.created_at[PARENT]:  # After a move, a later start has other paths.
                of_sweep = values_affecting(Affects.RESULTS, of_sweep, state.config["task"])
                change.params |= self._params(of_sweep)
            change.tags |= _input_tags(state.inputs) | {"outcome": "running", "reason": ""}
            change.status = "RUNNING"
            self._mark_winner(None)  # A sweep that goes on may find a better one.
        elif isinstance(event, events.SweepEnded):
            change.tags |= {"outcome": state.status, "reason": _text(state.reason or "")}
            change.status = _STATUS.get(state.status, "KILLED")
            step = sum(trial.examples_seen for trial in state.trials.values())
            step = self._steps[PARENT].reached = max(step, self._steps[PARENT].reached)
            self._log(change, {"device_seconds": state.device_seconds}, step)
            if winner := state.winner():
                change.tags |= {"best_trial": winner.id, "caveats": _text("; ".join(caveats(state)))}
                for finalist in state.finalists():
                    theirs = self.pending.setdefault(finalist.id, RunChange())
                    theirs.time = change.time
                    self._log(theirs, {"mean_score": finalist.mean_score}, self._steps[finalist.id].reached)
                self._log(change, {"best_score": winner.score, **_test_metrics(winner.test_metrics)}, step)
                self._mark_winner(winner.id if state.status == "completed" else None)

    def _mark_winner(self, trial_id: str | None) -> None:
        for run, tags in ((self._marked, dict.fromkeys(_WINNER_TAGS, "")), (trial_id, _WINNER_TAGS)):
            if run is not None:
                self.pending.setdefault(run, RunChange()).tags |= tags
        self._marked = trial_id

    def _take_for_trial(self, event: events.TrialEvent, change: RunChange) -> None:
        trial = self.state.trials[event.trial]
        steps, config = self._steps[trial.id], self.state.config
        match event:
            case events.TrialCreated():
                memory = {f"memory.{key}": config["memory"][key] for key in ("min_batch_size", "on_oom")}
                settings = {key: value for key, value in flatten(event.settings).items() if value is not None}
                change.params |= self._params({"task": config["task"], **memory, **settings, **trial.params})
                if config["search"]["learning_rate_scaling"] != "none":
                    change.params["scaled_learning_rate"] = _text(settings["training.learning_rate"])
                if trial.repeat_of is not None:
                    change.tags["repeat_of"] = trial.repeat_of
                if trial.reused_from is not None:
                    change.tags["reused_from"] = trial.reused_from
                    self._log(change, {"device_seconds": trial.device_seconds}, 0)
            case events.TrialReset():
                # The run keeps the earlier curves, and the new ones follow them.
                change.tags |= {"reused_from": "", "last_restart": _text(event.reason), "caveats": ""}
                steps.offset = steps.reached
            case events.TrialMutated():
                numbers = {key: value for key, value in trial.params.items() if type(value) in (int, float)}
                self._log(change, {**numbers, "donor": int(event.donor)}, steps.reached)
                change.tags["current_params"] = _text(trial.params)
            case events.TrialLaunched():
                change.status = "RUNNING"
                change.tags |= {"outcome": "running", "reason": ""}
                # A trial that went on under changed code names each.
                codes = {"code": " ".join(trial.codes)} if trial.codes else {}
                change.tags |= _input_tags(self.state.inputs | codes)
                if trial.reused_from is None:
                    change.tags["memory.limit"] = str(config["memory"]["limit"] or "")
            case events.Reported(record=Started() as started):
                change.tags |= started.facts | ({} if started.seed is None else {"seed": str(started.seed)})
                if trial.shrinks != steps.shrinks:
                    steps.offset, steps.shrinks = steps.reached, trial.shrinks
            case events.Reported(record=Progress() as progress):
                step = steps.offset + trial.examples_seen
                fresh = {
                    name: value
                    for name, value in progress.metrics.items()
                    if name in _SIZES or (step >= steps.reached and step > steps.logged.get(name, -1))
                }
                steps.reached = max(steps.reached, step)
                steps.logged |= dict.fromkeys(fresh, steps.reached)
                self._log(change, fresh, steps.reached)
                change.tags["exactness"] = progress.exactness
                change.tags["rescued"] = _text(progress.was_rescued)
            case events.Reported(record=DeviceUsed()):
                self._log(change, {"device_seconds": trial.device_seconds}, steps.reached)
            case events.Reported(record=Notice() as notice):
                notices = self._notices[trial.id] = [*self._notices.get(trial.id, ()), notice.text]
                change.tags["notice"] = _text("\n".join(dict.fromkeys(notices)))
            case events.TrialRequeued():
                change.tags |= {"restarts": str(trial.restarts), "tier": str(trial.tier)}
                change.tags["last_restart"] = _text(event.reason)
            case events.Reported(record=Caveat()):
                change.tags |= _caveat_tags(trial)
            case events.TrialEnded() | events.Reported(record=Rejected()):
                outcome = str(trial.outcome)
                change.status = _STATUS.get(outcome, "KILLED")
                change.tags |= {"outcome": outcome, "reason": _text(trial.reason or "")} | _caveat_tags(trial)
                steps.reached = max(steps.reached, steps.offset + trial.examples_seen)
                last = {name: getattr(trial, name) for name in ("score", *_SIZES[:3], "optimizer_steps")}
                last["outcome_order"] = OUTCOME_ORDER.index(outcome) if trial.is_finished else None
                self._log(change, last, steps.reached)
            case events.Reported(record=Tested() as tested):
                self._log(change, _test_metrics(tested.metrics), steps.reached)

    def _log(self, change: RunChange, metrics: dict[str, Any], step: int) -> None:
        for name, key in self._metric_keys.of(metrics).items():
            if (value := metrics[name]) is not None:
                # MLflow would store infinity as the largest float, which no run ever reached.
                change.metrics.append((key, value if math.isfinite(value) else math.nan, change.time, step))

    def _params(self, values: dict[str, Any]) -> dict[str, str]:
        return {key: _text(values[name]) for name, key in self._param_keys.of(values).items()}


def _changes_a_run(event: events.Event) -> bool:
    match event:
        case events.Reported(record=Progress() as progress):
            return bool(progress.metrics)
        case events.Reported():
            return not isinstance(event.record, Saving | Evaluated | Stored | Working)
    return not isinstance(
        event, events.SweepLinked | events.TrialLinked | events.TrialPaused | events.RoundStarted
    )


def _input_tags(inputs: dict[str, str]) -> dict[str, str]:
    names = {name: name if name == "git commit" else f"{name} fingerprint" for name in inputs}
    return {names[name].replace(" ", "_"): _text(value) for name, value in inputs.items()}


def _caveat_tags(trial: Trial) -> dict[str, str]:
    found = trial_caveats(trial)
    return {"caveats": _text("; ".join(found))} if found else {}


def _test_metrics(metrics: dict[str, float] | None) -> dict[str, float]:
    return {f"test_{name}": value for name, value in (metrics or {}).items()}


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:MAX_VALUE_LENGTH]

"""What the ledger's events add up to."""

from dataclasses import dataclass, field
from typing import Any

from trials.records import Outcome
from trials.spec import Goal

Event = dict[str, Any]

CAN_WIN = ("completed", "stopped_early")
_PROGRESS = ("examples_seen", "optimizer_steps", "fraction_done", "oom_count")


@dataclass
class Trial:
    id: str
    params: dict[str, Any]
    run_id: str | None = None
    outcome: Outcome | None = None
    reason: str | None = None
    score: float | None = None
    batch_size: int | None = None
    settled_batch_size: int | None = None
    oom_count: int = 0
    optimizer_steps: int = 0
    examples_seen: int = 0
    fraction_done: float = 0
    exactness: str | None = None
    is_running: bool = False
    tier: int = 0
    restarts: int = 0
    max_micro_batch: int | None = None
    shrinks: int = 0  # how often it has started over at another batch size
    test_metrics: dict[str, float] | None = None  # None until it has been tested

    @property
    def is_finished(self) -> bool:
        return self.outcome not in (None, "interrupted")


@dataclass
class SweepState:
    config: dict[str, Any] = field(default_factory=dict)  # resolved, as of the latest start
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints of the data and the base model
    status: str = "running"
    reason: str | None = None
    trials: dict[str, Trial] = field(default_factory=dict)
    experiment_id: str | None = None
    run_id: str | None = None

    @property
    def goal(self) -> Goal:
        return self.config["metric"]["goal"]

    def ranking(self) -> list[Trial]:
        """The trials that can win, best first. A tie goes to the earlier trial."""
        sign = -1 if self.goal == "maximize" else 1
        able = (each for each in self.trials.values() if each.outcome in CAN_WIN and each.score is not None)
        return sorted(able, key=lambda trial: sign * (trial.score or 0))

    def winner(self) -> Trial | None:
        return next(iter(self.ranking()), None)

    def apply(self, event: Event) -> None:
        match event["event"]:
            case "sweep_started":
                self.config, self.inputs = event["config"], event["inputs"]
                self.status, self.reason = "running", None
                for trial in self.trials.values():
                    trial.is_running = False
            case "sweep_ended":
                self.status, self.reason = event["status"], event["reason"]
            case "sweep_linked":
                self.experiment_id, self.run_id = event["experiment_id"], event["run_id"]
            case "mlflow_moved":
                self.config["mlflow"] = event["mlflow"]
            case "trial_created":
                self.trials[event["trial"]] = Trial(event["trial"], event["params"])
            case _ if "trial" in event:
                _apply_to_trial(self.trials[event["trial"]], event)


def _apply_to_trial(trial: Trial, event: Event) -> None:
    match event["event"]:
        case "trial_linked":
            trial.run_id = event["run_id"]
        case "trial_launched":
            trial.outcome, trial.reason, trial.is_running = None, None, True
        case "started":
            if trial.batch_size not in (None, event["batch_size"]):
                trial.shrinks, trial.score = trial.shrinks + 1, None
            trial.batch_size = event["batch_size"]
        case "progress":
            for name in _PROGRESS:
                setattr(trial, name, event[name])
            if event["settled_batch_size"] is not None:  # a restarted trial has none until it has probed
                trial.settled_batch_size, trial.exactness = event["settled_batch_size"], event["exactness"]
        case "evaluated":
            trial.score = event["best"]
        case "trial_requeued":
            trial.tier, trial.restarts = event["tier"], event["restarts"]
            trial.max_micro_batch, trial.is_running = event["max_micro_batch"], False
        case "trial_ended":
            trial.outcome, trial.reason, trial.is_running = event["outcome"], event["reason"], False
        case "tested":
            trial.test_metrics = event["metrics"]

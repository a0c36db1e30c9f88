"""Scores the challenger and the champion afresh, on the cluster's devices."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.ledger.state import Attempt, Trial
from orchestrator.preflight.inputs import Inputs, at_commit
from orchestrator.report.terminal import Terminal
from orchestrator.retraining.decision import BOTH, CHALLENGER, CHAMPION, CannotScore, Comparison, compare
from orchestrator.signals import Signals
from orchestrator.sweep.scratch_session import run_to_the_end, scratch_session
from trials.errors import InputError
from trials.prediction.model_info import InferenceOptions, data_settings, inference_options
from trials.records import Ended, Record, Scored
from trials.spec import BASE_MODEL
from trials.tasks import find_task


class Scorer:
    def __init__(self, trials: Sequence[Trial], max_restarts: int) -> None:
        self._queue = deque(trials)
        self._max_restarts = max_restarts
        self._is_busy = False
        self.statistics: dict[str, Any] = {}
        self.failure: CannotScore | None = None
        self.stopping: tuple[str, str] | None = None

    def next_attempt(self) -> Attempt | None:
        """Scores one model at a time, so that the second starts warm on the same device."""
        if self._is_busy or self.stopping or self.failure or not self._queue:
            return None
        self._is_busy = True
        return Attempt(self._queue.popleft(), "score")

    def stop(self, status: str, reason: str) -> None:
        self.stopping = status, reason

    def on_records(self, attempt: Attempt, records: Sequence[Record]) -> bool:
        trial = attempt.trial
        for record in records:
            if isinstance(record, Scored):
                self.statistics[trial.id] = record.statistics
            elif isinstance(record, Ended):
                if record.fault == "setup":
                    self.failure = CannotScore(BOTH, record.reason)
                elif record.fault and trial.restarts < self._max_restarts:
                    trial.restarts += 1
                    self._queue.append(trial)
                elif trial.id not in self.statistics:
                    self.failure = CannotScore(trial.id, record.reason)
                self._is_busy = False
                return False
        return not self.stopping


def compare_on_cluster(
    loaded: LoadedConfig,
    inputs: Inputs,
    winner: Trial,
    params: Params,
    folders: dict[str, Path],
    terminal: Terminal,
    signals: Signals,
) -> Comparison:
    """Scores each model on the resources of the winner. `params` say which rows are held out."""
    config = loaded.config
    own_params = scoring_params(config.task, folders)
    if find_task(config.task).is_scored_against_base:
        trained = loaded.settings(winner.params)
        params = params | {BASE_MODEL: at_commit(trained, inputs.commit_of(trained))["model"]}
    trials = [Trial(who, params | own, tier=winner.tier) for who, own in own_params.items()]
    scorer = Scorer(trials, config.recovery.max_restarts)
    with scratch_session(loaded, terminal, list(folders), inputs=inputs) as session:
        run_to_the_end(scorer, session, signals, terminal)
    if scorer.failure is not None:
        raise scorer.failure
    name, metric = config.metric.name, find_task(config.task).metrics[config.metric.name]
    challenger, champion = scorer.statistics[CHALLENGER], scorer.statistics.get(CHAMPION)
    if champion is not None and metric.statistics is None:
        try:
            challenger, champion = find_task(config.task).comparable_losses(challenger, champion)
        except InputError as error:
            raise CannotScore(BOTH, error) from None
    return compare(name, config.metric.goal, metric.score, challenger, champion, config.retrain.confidence)


def scoring_params(task: str, folders: dict[str, Path]) -> dict[str, Params]:
    """Returns the settings with which each model reads rows as it was trained to."""
    keys = ["data.max_length", *(option.key for option in find_task(task).options if option.is_per_model)]
    found: dict[str, Params] = {}
    for who, folder in folders.items():
        try:
            options = inference_options(folder, InferenceOptions())
        except InputError as error:
            raise CannotScore(who, error) from None
        if options.task != task:
            raise CannotScore(who, f"its task is {options.task}. Give this model another retrain.model")
        data = data_settings(folder, options)
        found[who] = {"model.name": str(folder)} | {key: data[key.removeprefix("data.")] for key in keys}
    if find_task(task).shares_max_length:
        shortest = min(each["data.max_length"] for each in found.values())
        return {who: each | {"data.max_length": shortest} for who, each in found.items()}
    return found

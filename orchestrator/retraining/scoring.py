"""Scores the challenger and the champion afresh, on the cluster's devices."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.ledger.state import Attempt, Trial
from orchestrator.report.terminal import Terminal
from orchestrator.retraining.decision import Comparison, compare
from orchestrator.signals import Signals
from orchestrator.sweep.scratch_session import run_to_the_end, scratch_session
from trials.errors import InputError
from trials.prediction.model_info import InferenceOptions, inference_options
from trials.records import Ended, Record, Scored
from trials.scoring.aggregate import LOSSES, aggregate_metric

CHALLENGER, CHAMPION = "challenger", "champion"


class CannotScore(Exception):
    def __init__(self, who: str, cause: object) -> None:
        super().__init__(f"the {who} cannot be loaded and scored: {cause}")
        self.who = who


class _Scorer:
    def __init__(self, trials: Sequence[Trial], max_restarts: int) -> None:
        self._queue = deque(trials)
        self._max_restarts = max_restarts
        self._is_busy = False
        self.evidence: dict[str, Any] = {}
        self.failure: CannotScore | None = None
        self.stopping: tuple[str, str] | None = None

    def next_attempt(self) -> Attempt | None:
        """One at a time: the second starts warm, on the same device."""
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
                self.evidence[trial.id] = record.evidence
            elif isinstance(record, Ended):
                if record.fault and trial.restarts < self._max_restarts:
                    trial.restarts += 1
                    self._queue.append(trial)
                elif trial.id not in self.evidence:
                    self.failure = CannotScore(trial.id, record.reason)
                self._is_busy = False
                return False
        return not self.stopping


def compare_on_cluster(
    loaded: LoadedConfig,
    winner: Trial,
    params: Params,
    folders: dict[str, Path],
    terminal: Terminal,
    signals: Signals,
) -> Comparison:
    """`params` say which rows are held out. Each model gets the resources on which the winner trained."""
    config = loaded.config
    trials = [
        Trial(who, params | reading, tier=winner.tier)
        for who, reading in readings(config.task, folders).items()
    ]
    scorer = _Scorer(trials, config.recovery.max_restarts)
    with scratch_session(loaded, terminal, list(folders), is_checked=True) as session:
        run_to_the_end(scorer, session, signals, terminal)
    if scorer.failure is not None:
        raise scorer.failure
    name, challenger, champion = (
        config.metric.name,
        scorer.evidence[CHALLENGER],
        scorer.evidence.get(CHAMPION),
    )
    if champion is not None and name in LOSSES:
        champion = champion.copy()
        champion[:, 1] = challenger[:, 1]  # another tokenizer cuts the same text into more or fewer items
    formula = partial(aggregate_metric, config.task, name)
    return compare(name, config.metric.goal, formula, challenger, champion, config.retrain.confidence)


def readings(task: str, folders: dict[str, Path]) -> dict[str, Params]:
    """Each model reads as it was trained to, but a loss by token must cover the same tokens for both."""
    found: dict[str, Params] = {}
    for who, folder in folders.items():
        try:
            usage = inference_options(folder, InferenceOptions())
        except InputError as error:
            raise CannotScore(who, error) from None
        if usage.task != task:
            raise CannotScore(who, f"its task is {usage.task}. Give this model another retrain.model")
        found[who] = {"model.name": str(folder), "data.max_length": usage.max_length}
        if task == "seq2seq":
            found[who]["data.prefix"] = usage.prefix
    if task in ("causal-lm", "token-classification"):
        shortest = min(each["data.max_length"] for each in found.values())
        return {who: each | {"data.max_length": shortest} for who, each in found.items()}
    return found

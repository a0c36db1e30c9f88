"""Makes the sweep's new trials: the search's, and then the reruns of its finalists."""

from typing import Any

from transformers import TrainingArguments

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.sections import MAX_SEED
from orchestrator.config.uris import without_secrets
from orchestrator.ledger import events
from orchestrator.ledger.state import SweepState
from orchestrator.search.searcher import Searcher
from trials.records import Evaluated, Started


class TrialGenerator:
    def __init__(self, loaded: LoadedConfig, state: SweepState) -> None:
        config = loaded.config
        self._loaded = loaded
        self._state = state
        self._search = Searcher(config.parameters, config.search, config.metric.goal, state.first_settings)
        self._searched = 0
        self._unfinished: set[str] = set()
        self.is_exhausted = False

    def next(self) -> events.TrialCreated | None:
        if self._searched < self._loaded.config.search.max_trials and not self.is_exhausted:
            params = self._search.suggest()
            if params is not None:
                return self._created(params, None)
            self.is_exhausted = True
        search = self._loaded.config.search
        if self._unfinished or not search.finalists:
            return None
        for finalist in self._state.finalists():
            if (number := len(finalist.repeats) + 1) < search.finalist_seeds:
                seed = self._loaded.settings(finalist.params).get("training.seed", TrainingArguments.seed)
                return self._created(
                    finalist.params | {"training.seed": (seed + number) % MAX_SEED}, finalist.id
                )
        return None

    def learn(self, state: SweepState, event: events.TrialEvent) -> None:
        trial = state.trials[event.trial]
        if trial.repeat_of is not None:
            return
        match event:
            case events.TrialCreated():
                self._searched += 1
                self._unfinished.add(trial.id)
                self._search.note_created(trial)
            case events.Reported(record=Started()):
                self._search.note_started(trial)
            case events.Reported(record=Evaluated() as evaluated):
                self._search.note_evaluated(trial, evaluated.compare_at)
            case events.TrialEnded() if trial.is_finished:
                self._unfinished.discard(trial.id)
                self._search.note_finished(trial)

    def _created(self, params: dict[str, Any], repeat_of: str | None) -> events.TrialCreated:
        settings = without_secrets(dict(self._loaded.settings(params)))
        return events.TrialCreated(f"{len(self._state.trials) + 1:03}", params, settings, repeat_of)

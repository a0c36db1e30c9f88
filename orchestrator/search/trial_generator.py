"""Makes the sweep's new trials: the search's, and then the reruns of its finalists."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.config.schema.search_space import Params
from orchestrator.config.schema.sections import MAX_SEED, SearchConfig
from orchestrator.config.uris import without_secrets
from orchestrator.ledger.events import TrialCreated
from orchestrator.ledger.state import SweepState
from orchestrator.search.searcher import Searcher
from trials.spec import Settings

# This is the default of TrainingArguments, whose import would bring in torch.
TRAINER_SEED = 42


@dataclass
class TrialGenerator:
    searcher: Searcher
    search: SearchConfig
    settings_of: Callable[[Params], Settings]

    def next(self, state: SweepState) -> TrialCreated | None:
        search, searched = self.search, self.searcher.trials
        is_searching = len(searched) < search.max_trials and not self.searcher.end_reason
        if is_searching and (params := self.searcher.suggest()) is not None:
            return self._created(state, params, None)
        if not search.finalists or any(each.outcome is None for each in searched):
            return None
        for finalist in state.finalists():
            if (number := len(finalist.repeats) + 1) < search.finalist_seeds:
                seed = self.settings_of(finalist.params).get("training.seed", TRAINER_SEED)
                params = finalist.params | {"training.seed": (seed + number) % MAX_SEED}
                return self._created(state, params, finalist.id)
        return None

    def _created(self, state: SweepState, params: Params, repeat_of: str | None) -> TrialCreated:
        settings = without_secrets(dict(self.settings_of(params)))
        return TrialCreated(f"{len(state.trials) + 1:03}", params, settings, repeat_of)

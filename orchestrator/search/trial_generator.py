"""Makes the sweep's new trials: the search's, and then the reruns of its finalists."""

from dataclasses import dataclass

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.script_names import trainer_name
from orchestrator.config.schema.search_space import Params
from orchestrator.config.schema.sections import MAX_SEED
from orchestrator.config.uris import without_secrets
from orchestrator.ledger.events import TrialCreated
from orchestrator.ledger.state import SweepState
from orchestrator.search.searcher import Searcher
from trials.script_values import script_values
from trials.spec import Settings

# This is the default of TrainingArguments, whose import would bring in torch.
TRAINER_SEED = 42


@dataclass
class TrialGenerator:
    searcher: Searcher
    loaded: LoadedConfig

    def next(self, state: SweepState) -> TrialCreated | None:
        search = self.loaded.config.search
        is_searching = state.sampled_count < search.max_trials and not self.end_reason(state)
        if is_searching and (params := self.searcher.suggest()) is not None:
            return new_trial(state, self.loaded, self.loaded.with_links(params), None)
        searched = (each for each in state.trials.values() if each.repeat_of is None)
        if not search.finalists or not all(each.is_finished for each in searched):
            return None
        for finalist in state.finalists():
            if (number := len(finalist.repeats) + 1) < search.finalist_seeds:
                params = rerun_params(self.loaded, finalist.params, number)
                return new_trial(state, self.loaded, params, finalist.id)
        return None

    def end_reason(self, state: SweepState, stop_reason: str | None = None) -> str | None:
        """Says why the search ends before `max_trials`, if it does. `stop_reason` is the sweep's own."""
        if stop_reason and any(each.reason == stop_reason for each in state.trials.values()):
            return stop_reason
        search = self.loaded.config.search
        if state.sampled_count >= search.max_trials:
            return None
        if (patience := search.patience) and state.trials_without_gain >= patience:
            last = f"last {state.trials_without_gain} trials" if patience > 1 else "last trial"
            return f"the {last} brought no gain, and search.patience is {patience}"
        return self.searcher.end_reason or stop_reason


def new_trial(state: SweepState, loaded: LoadedConfig, params: Params, repeat_of: str | None) -> TrialCreated:
    settings = without_secrets(dict(loaded.settings(params)))
    return TrialCreated(f"{len(state.trials) + 1:03}", params, settings, repeat_of)


def rerun_params(loaded: LoadedConfig, params: Params, number: int) -> Params:
    """Returns a finalist's params with the seeds of its rerun. The first rerun has the number 1."""
    settings = loaded.settings(params)
    own = _own_seeds(settings)
    seed = settings.get("training.seed", next(iter(own.values()), TRAINER_SEED))
    seeds = {key: (each + number) % MAX_SEED for key, each in (own | {"training.seed": seed}).items()}
    return loaded.with_links(params | seeds) | seeds  # A key may follow a seed, or a seed another key.


def _own_seeds(settings: Settings) -> dict[str, int]:
    """Returns the seeds that a script is given, from which it may draw its weights before any Trainer."""
    script, seeds = settings.get("script"), {}
    if isinstance(script, dict) and script.keys() >= {"args", "env"}:
        for section, values in reversed(script.items()):  # A named argument replaces the list's.
            for name, value in script_values({section: values}):
                key = f"script.{'env' if section == 'env' else 'args'}.{name}"
                if trainer_name(key) == "seed" and str(value).isdecimal():
                    seeds[key] = int(value)
    return seeds

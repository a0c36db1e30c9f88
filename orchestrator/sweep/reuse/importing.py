"""Begins a sweep's ledger with the earlier trials that it reuses, so that a resume needs no other sweep."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.ledger import events
from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.moves import Place
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.schedulers import make_scheduler
from orchestrator.schedulers.early_stopping import Pruner
from orchestrator.search.trial_generator import new_trial, rerun_params
from orchestrator.sweep.reuse.conditions import Conditions
from orchestrator.sweep.reuse.earlier import EarlierTrial, earlier_trials
from orchestrator.sweep.reuse.matching import Mismatch, check_same, params_today
from orchestrator.sweep.reuse.own_data import ONLY_SAMPLED, BuildTrainer, OwnData, is_only_sampled
from trials.records import Caveat, DeviceUsed, Evaluated, Saving, Unread

MAX_REASONS = 5
_WOULD_GO_ON = "stopped early, where today's scheduler would let it go on"


class Reuse:
    """Finds the trials of this config's earlier sweeps that are trials of today's too."""

    def __init__(
        self, loaded: LoadedConfig, conditions: Conditions, build: BuildTrainer, say: Callable[[str], None]
    ) -> None:
        self._loaded = loaded
        self._conditions = conditions
        self._own_data = OwnData(build) if loaded.catalog.custom_trainer else None
        self._say = say
        folders, today = SweepFolder.begun_by(loaded), Place.today(loaded)
        self._earlier = list(earlier_trials(folders, today, lambda text: say(f"warning: {text}")))
        self._state = SweepState(config=loaded.resolved())
        self._events: list[events.Event] = []
        self._sources: dict[str, EarlierTrial] = {}  # by today's trial
        self._reasons: dict[str, str] = {}  # by origin
        matches = self._matches()
        unfinished = self._would_go_on([earlier for _, earlier in matches])
        self._reasons |= {each.origin: _WOULD_GO_ON for each in unfinished}
        for params, earlier in matches:
            if earlier not in unfinished:
                self._add(earlier, params, None)
        for finalist in self._state.finalists():
            self._add_reruns(finalist)

    def begin(self, ledger: Ledger, started: events.SweepStarted, store: ArtifactStore) -> None:
        # The models come first, so the ledger never names one that is yet to be copied.
        models = {trial_id: self._sources[trial_id].model for trial_id in sorted(store.kept(self._state))}
        copied = {
            trial_id for trial_id, model in models.items() if model and store.copy_model(model, trial_id)
        }
        first: list[events.Event] = [started]
        for event in self._events:
            if isinstance(event, events.TrialCreated):
                event = replace(event, lacks_model=event.trial not in copied)
            first.append(replace(event, time=started.time))
        ledger.begin(first)
        for line in self._lines():
            self._say(self._loaded.redact(line))

    def _matches(self) -> list[tuple[Params, EarlierTrial]]:
        """Returns one trial for each setting, oldest first. Of equally good ones, it takes the newest."""
        found: dict[str, tuple[Params, EarlierTrial]] = {}
        for earlier in self._earlier:
            try:
                self._check_result(earlier)
                params = params_today(earlier, self._loaded)
                rival = found.get(key := json.dumps(params, sort_keys=True))
                if rival is None or _merit(earlier) > _merit(rival[1]):
                    self._check_experiment(earlier, params)
                    found[key] = params, earlier
            except Mismatch as error:
                if earlier.trial.repeat_of is None:  # A rerun differs in its seed, which is no news.
                    self._reasons.setdefault(earlier.origin, str(error))
        age = {each.folder: place for place, each in enumerate(self._earlier)}
        return sorted(found.values(), key=lambda pair: (-age[pair[1].folder], int(pair[1].trial.id)))

    def _would_go_on(self, matches: list[EarlierTrial]) -> set[EarlierTrial]:
        """Judges each stopped trial as if it ran again today, after those that went to their end.

        The others are reused, since a scheduler that knew only the survivors would stop too many new trials.
        """
        config = self._loaded.config
        pruner, past = (
            Pruner(make_scheduler(config.scheduler), config.metric.goal),
            SweepState(self._state.config),
        )
        found = {each for each in matches if not each.is_whole}
        for earlier in sorted(matches, key=lambda each: not each.is_whole):
            trial = past.trials[earlier.origin] = Trial(earlier.origin, {})
            for event in earlier.history:
                past.apply(replace(event, trial=trial.id))
                record = event.record if isinstance(event, events.Reported) else None
                if isinstance(record, Evaluated) and pruner.reason_to_stop(trial, record):
                    found.discard(earlier)
            pruner.forget_void_scores(trial)
        return found

    def _check_result(self, earlier: EarlierTrial) -> None:
        if self._loaded.config.scheduler.type == "pbt":
            raise Mismatch("pbt trains its whole population together")
        if flaw := earlier.flaw():
            raise Mismatch(flaw)

    def _check_experiment(self, earlier: EarlierTrial, params: Params) -> None:
        check_same(earlier, params, self._loaded, self._conditions)
        if self._own_data:
            self._own_data.check(earlier, params)

    def _add_reruns(self, finalist: Trial) -> None:
        """Stops at the first seed that is missing, as the sweep counts on from the reruns that it has."""
        for number in range(1, self._loaded.config.search.finalist_seeds):
            params = rerun_params(self._loaded, finalist.params, number)
            if (earlier := next(self._trained_with(params), None)) is None:
                return
            self._add(earlier, params, finalist.id)

    def _trained_with(self, params: Params) -> Iterator[EarlierTrial]:
        for earlier in (each for each in self._earlier if each.is_whole):
            try:
                self._check_result(earlier)
                self._check_experiment(earlier, params)
            except Mismatch:
                continue
            yield earlier

    def _add(self, earlier: EarlierTrial, params: Params, repeat_of: str | None) -> None:
        created = new_trial(self._state, self._loaded, params, repeat_of)
        self._write(replace(created, reused_from=earlier.origin, lacks_model=earlier.model is None))
        self._sources[created.trial] = earlier
        *history, ended = earlier.history
        if self._own_data and is_only_sampled(earlier) and ONLY_SAMPLED not in earlier.trial.caveats:
            history.append(events.Reported(created.trial, Caveat(ONLY_SAMPLED)))
        for event in (*history, ended):
            if copy := self._as_of_today(event, params):
                self._write(replace(copy, trial=created.trial))

    def _as_of_today(self, event: events.TrialEvent, params: Params) -> events.TrialEvent | None:
        """Leaves out the cost, and what only the earlier sweep's runs, rounds and resumes needed."""
        match event:
            case events.Reported(record=DeviceUsed() | Saving()) | events.TrialEnded(outcome="interrupted"):
                return None
            case events.Reported(record=Unread() as unread):
                advice = {key: text for key, text in unread.advice.items() if key in params}
                return replace(event, record=Unread(advice, [key for key in unread.named if key in advice]))
            case events.TrialRequeued():
                return replace(event, tier=min(event.tier, len(self._loaded.config.resources.tiers)))
            case events.TrialLaunched() | events.Reported() | events.TrialEnded():
                return event
        return None

    def _write(self, event: events.Event) -> None:
        self._events.append(event)
        self._state.apply(event)

    def _lines(self) -> list[str]:
        if not self._earlier:
            return ["Reused no trial, as no earlier sweep of this config has one."]
        reused = {each.origin for each in self._sources.values()}
        reasons = Counter(reason for origin, reason in self._reasons.items() if origin not in reused)
        reruns = sum(each.repeat_of is not None for each in self._state.trials.values())
        count = len(self._sources) - reruns
        headline = f"Reused {_counted(count, 'earlier trial') if count else 'no earlier trial'}"
        lines = [headline + (f" and {_counted(reruns, 'seed rerun')}." if reruns else ".")]
        listed = reasons.most_common(MAX_REASONS)
        lines += [f"  {_counted(number, 'trial')} not reused: {reason}" for reason, number in listed]
        if others := reasons.total() - sum(number for _, number in listed):
            lines.append(f"  {_counted(others, 'trial')} not reused for other reasons")
        return lines


def _merit(earlier: EarlierTrial) -> tuple[bool, int, bool]:
    """Prefers a whole trial, or else the one that got furthest, and then one that still has its model."""
    return earlier.is_whole, 0 if earlier.is_whole else earlier.trial.examples_seen, earlier.model is not None


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

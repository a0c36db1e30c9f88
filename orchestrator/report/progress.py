"""Shows a running sweep: as a live table, or as one line for each event."""

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from orchestrator.ledger import events
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.report.formatting import number, printable, short_params
from trials.records import Caveat, Evaluated, Notice, Progress, Rejected

_STYLES = {"completed": "green", "collapsed": "yellow", "diverged": "yellow", "failed": "red"}
LINES_AROUND_THE_TABLE = 6


def live_table(state: SweepState, height: int) -> RenderableType:
    table = Table(box=None, header_style="bold", pad_edge=False)
    for name in live_header(state):
        table.add_column(Text(name), no_wrap=name != "parameters", overflow="ellipsis")
    for trial in live_trials(state, max(3, height - LINES_AROUND_THE_TABLE)):
        table.add_row(
            trial.id,
            ProgressBar(1, trial.fraction_done, width=12),
            *map(number, (trial.score, trial.batch_size, trial.settled_batch_size)),
            Text(activity(trial), _STYLES.get(trial.outcome or "", "")),
            Text(printable(short_params(trial.params)), no_wrap=True),
        )
    return Group(table, Text(finished_count(state)))


def live_header(state: SweepState) -> list[str]:
    return ["trial", "progress", state.config["metric"]["name"], "batch", "settled", "state", "parameters"]


def live_trials(state: SweepState, limit: int) -> list[Trial]:
    """Returns the running trials, and then as many of the best and the latest as the limit allows."""
    trials = list(state.trials.values())
    running = [trial for trial in trials if trial.outcome is None]
    finished = [trial for trial in trials if trial.is_finished]
    shown = {each.id: each for each in [*running, *state.ranking()[:3], *reversed(finished)]}
    return sorted(list(shown.values())[:limit], key=lambda each: int(each.id))


def finished_count(state: SweepState) -> str:
    searched = [trial for trial in list(state.trials.values()) if trial.repeat_of is None]
    new = sum(trial.is_finished and not (trial.reused_from or trial.is_retrained) for trial in searched)
    limit = state.config["search"]["max_trials"]
    if reused := sum(bool(trial.reused_from or trial.is_retrained) for trial in searched):
        return f"{new} of up to {limit} new trials finished, beside {reused} reused"
    return f"{new} of {limit} trials finished"


def activity(trial: Trial) -> str:
    if trial.outcome:
        return trial.outcome + (" (reused)" if trial.reused_from else "")
    if not trial.is_running:
        return "waiting"
    return "starting" if trial.settled_batch_size is None else "training"


class EventLines:
    """Describes events in one line each. Routine events are left out where a live table shows them."""

    def __init__(self, state: SweepState, with_routine: bool) -> None:
        self._state = state
        self._with_routine = with_routine
        self._settled: dict[str, int | None] = {}
        self._notices: set[str] = set()

    def of(self, event: events.Event) -> str | None:
        if not isinstance(event, events.TrialEvent):
            return None
        trial = self._state.trials[event.trial]
        if (
            isinstance(event, events.Reported)
            and isinstance(event.record, Notice)
            and trial.batch_size is None
        ):
            # What trials say as they start is mostly true of them all. Each one's MLflow run still has it.
            if event.record.text in self._notices:
                return None
            self._notices.add(event.record.text)
        text = _unusual(trial, event) or (self._routine(trial, event) if self._with_routine else None)
        return text and f"trial {trial.id}: {text}"

    def _routine(self, trial: Trial, event: events.Event) -> str | None:
        metric, settled = self._state.config["metric"]["name"], trial.settled_batch_size
        match event:
            case events.TrialLaunched():
                verb = "goes on" if trial.rounds else "starts"
                verb = f"reruns trial {trial.repeat_of}" if trial.repeat_of else verb
                return f"{verb} with {short_params(trial.params) or 'the fixed settings'}"
            case events.Reported(record=Progress()) if settled != self._settled.get(trial.id):
                self._settled[trial.id] = settled
                return f"batch {number(trial.batch_size)} requested, {settled} settled"
            case events.Reported(record=Evaluated() as evaluated):
                done = f"{trial.examples_seen:,} examples ({trial.fraction_done:.0%})"
                return f"{metric} {number(evaluated.score)} after {done}"
            case events.TrialEnded():
                return f"{trial.outcome}: {trial.reason or f'best {metric} {number(trial.score)}'}"
        return None


def _unusual(trial: Trial, event: events.Event) -> str | None:
    match event:
        case events.Reported(record=Notice(text) | Caveat(text)):
            return text
        case events.Reported(record=Rejected(reason)):
            return f"failed: {reason}"
        case events.TrialMutated():
            return f"goes on from trial {event.donor} with {short_params(trial.params)}"
        case events.TrialRequeued() | events.TrialReset():
            return event.reason
        case events.TrialEnded() if trial.outcome in ("collapsed", "diverged", "failed"):
            return f"{trial.outcome}: {trial.reason}"
    return None

"""Defines the ledger's events and their lines. The names of classes and fields are the stored format."""

import json
import math
import re
import time as clock
from dataclasses import asdict, dataclass, field, fields
from typing import Any, get_args

from orchestrator.config.schema.search_space import Params
from trials.records import Evaluated, Outcome, Record, Started


@dataclass(frozen=True)
class Event:
    time: float = field(default_factory=lambda: clock.time(), kw_only=True)


@dataclass(frozen=True)
class SweepStarted(Event):
    """Marks the first start, and each resume."""

    config: dict[str, Any]
    inputs: dict[str, str]
    first_settings: list[Params]
    validation_rows: int | None
    fingerprint_format: int = 1  # 2 covers nested folders
    evidence: dict[str, Any] = field(default_factory=dict)  # the sampler's, from before the first trial
    written: dict[str, Any] = field(default_factory=dict)  # the variables and relative paths behind `config`
    # A job before the trials may have read these files into a cache, so that no trial opens them.
    reads: dict[str, str] = field(default_factory=dict)
    startup_seconds: float = 0  # before this event, that count toward `search.max_minutes`
    config_folder: str = ""  # Relative paths began there.
    config_files: list[str] = field(default_factory=list)  # They say whose sweep it is: see `ownership`.


@dataclass(frozen=True)
class RoundStarted(Event):
    round: int


@dataclass(frozen=True)
class SweepEnded(Event):
    status: str
    reason: str | None


@dataclass(frozen=True)
class SweepLinked(Event):
    experiment_id: str | None
    run_id: str | None  # None if a restored store lacks the run, as with `TrialLinked`


@dataclass(frozen=True)
class MlflowMoved(Event):
    mlflow: dict[str, str]


@dataclass(frozen=True)
class TrialEvent(Event):
    trial: str


@dataclass(frozen=True)
class TrialCreated(TrialEvent):
    params: Params
    settings: dict[str, Any]
    repeat_of: str | None
    reused_from: str | None = None  # NAME/STAMP/TRIAL, where it was trained
    lacks_model: bool = False  # It is reused, and the earlier sweep has not kept its weights.


@dataclass(frozen=True)
class TrialLinked(TrialEvent):
    run_id: str | None


@dataclass(frozen=True)
class TrialLaunched(TrialEvent):
    # What decides the attempt's result beside its settings. `search.reuse` compares these.
    conditions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Reported(TrialEvent):
    """Carries a record from the trial's worker. It is stored under the record's name."""

    record: Record


@dataclass(frozen=True)
class TrialPaused(TrialEvent):
    rounds: int


@dataclass(frozen=True)
class TrialMutated(TrialEvent):
    donor: str
    params: Params


@dataclass(frozen=True)
class TrialRequeued(TrialEvent):
    reason: str
    tier: int
    restarts: int
    max_micro_batch: int | None


@dataclass(frozen=True)
class TrialReset(TrialEvent):
    """Takes back a reused trial's result, so that it is trained again from its start."""

    reason: str


@dataclass(frozen=True)
class TrialEnded(TrialEvent):
    outcome: Outcome
    reason: str | None


def reads_in(event: Event) -> dict[str, str]:
    """Returns the version of each file and Hub model that the event says a custom Trainer has read."""
    source = event.record if isinstance(event, Reported) else event
    return source.reads if isinstance(source, SweepStarted | Started | Evaluated) else {}


def _stored_name(kind: type) -> str:
    return re.sub(r"\B(?=[A-Z])", "_", kind.__name__).lower()


_KINDS = {
    _stored_name(kind): kind
    for kind in (*Event.__subclasses__(), *TrialEvent.__subclasses__(), *get_args(Record))
}
# These fields are newer than the format, and are written only where they differ from their defaults.
_ADDED_FIELDS: Any = (
    ("fingerprint_format", 1),
    ("evidence", {}),
    ("written", {}),
    ("config_folder", ""),
    ("config_files", []),
    ("reads", {}),
    ("was_split", False),
    ("was_rescued", False),
    ("is_held", False),
    ("reused_from", None),
    ("lacks_model", False),
    ("conditions", {}),
    ("arguments", {}),
    ("startup_seconds", 0),
)


def to_line(event: Event, **header: Any) -> str:
    values = asdict(event)
    values |= values.pop("record", {})
    values = {name: value for name, value in values.items() if (name, value) not in _ADDED_FIELDS}
    kind = type(event.record if isinstance(event, Reported) else event)
    return json.dumps({**header, "event": _stored_name(kind), **_encoded(values)}) + "\n"


def from_line(line: str | bytes) -> Event:
    """Parses a line, less any kind or field of a later release. Raises ValueError, KeyError or TypeError."""
    values = json.loads(line, object_hook=_decoded)
    kind, time = _KINDS.get(values["event"], Event), values["time"]
    made = kind(**{each.name: values[each.name] for each in fields(kind) if each.name in values})
    return made if isinstance(made, Event) else Reported(values["trial"], made, time=time)


def _encoded(value: Any) -> Any:
    """Wraps NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _encoded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encoded(item) for item in value]
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _decoded(mapping: dict[str, Any]) -> Any:
    return float(mapping["$float"]) if mapping.keys() == {"$float"} else mapping

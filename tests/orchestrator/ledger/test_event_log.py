import json
import math
import resource
import signal

import pytest

from orchestrator.ledger.event_log import Ledger, read_events, read_state
from orchestrator.ledger.events import Reported, RoundStarted, from_line, to_line
from orchestrator.ledger.summary import as_json, summarise
from tests.orchestrator.support import Play, configured, training
from tests.support import STORED
from trials import records
from trials.errors import InputError
from trials.storage import StorageFailed


@pytest.fixture
def play(tmp_path):
    return Play(configured(tmp_path, {"a": ["ä", "nan"]})).run(lambda trial: training([0.5, 0.7]))


def test_the_file_alone_gives_the_state_and_is_strict_json(play):
    play.ledger.append(Reported("001", records.Tested({"a": math.nan, "b": -math.inf})))
    for line in play.folder.ledger.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    state = read_state(play.folder.ledger)
    assert repr(state) == repr(play.state)
    assert state.trials["001"].test_metrics["b"] == -math.inf
    summary = json.loads(as_json(summarise(state, play.folder)), parse_constant=pytest.fail)
    assert summary["best"]["test_metrics"] == {"a": None, "b": None}


def test_a_cut_at_any_byte_keeps_every_whole_line_and_can_be_written_on(play, tmp_path):
    content, cut = play.folder.ledger.read_bytes(), tmp_path / "cut.jsonl"
    for size in range(0, len(content), 97):
        cut.write_bytes(content[:size])
        ledger = Ledger(cut)
        ledger.append(RoundStarted(2))
        ledger.close()
        events = [event for event, _ in read_events(cut)]
        assert (len(events), json.loads(cut.read_text().splitlines()[0])["format"]) == (
            content[:size].count(b"\n") + 1,
            1,
        )


def test_a_write_that_finds_the_disk_full_leaves_the_ledger_whole(play):
    before, limits = play.folder.ledger.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 10, limits[1]))
    try:
        with pytest.raises(StorageFailed, match="cannot write the ledger"):
            play.ledger.append(RoundStarted(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert play.folder.ledger.read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "from a newer release"),
        ('{"event": "trial_created"', "\0\0", ":2: this line is damaged"),
        ('"repeat_of"', '"other"', ":2: this line is damaged"),
    ],
)
def test_a_ledger_that_cannot_be_read_is_named_and_left_alone(play, old, new, message):
    changed = play.folder.ledger.read_text().replace(old, new, 1)
    play.folder.ledger.write_text(changed)
    with pytest.raises(InputError, match=message):
        Ledger(play.folder.ledger)
    assert play.folder.ledger.read_text() == changed


# The kinds that the stored sweeps lack, as format 1 writes them.
OTHER_LINES = [
    {"event": "round_started", "round": 2},
    {"event": "mlflow_moved", "mlflow": {"tracking_uri": "http://localhost:1", "experiment": "x"}},
    {"event": "notice", "trial": "001", "text": "note"},
    {"event": "trial_paused", "trial": "001", "rounds": 1},
    {"event": "trial_mutated", "trial": "001", "donor": "002", "params": {"x": 1}},
    {
        "event": "trial_requeued",
        "trial": "001",
        "reason": "lost",
        "tier": 0,
        "restarts": 1,
        "max_micro_batch": 4,
    },
]


def test_every_stored_kind_of_event_is_written_as_it_was_read():
    stored = [line for path in STORED.rglob("ledger.jsonl") for line in path.read_text().splitlines()]
    for values in [*map(json.loads, stored), *(each | {"time": 1.5} for each in OTHER_LINES)]:
        values.pop("format", None)
        assert json.loads(to_line(from_line(json.dumps(values)))) == values


def test_a_later_releases_kinds_and_fields_are_passed_over(play):
    text = play.folder.ledger.read_text().replace('"repeat_of"', '"new": 1, "repeat_of"')
    play.folder.ledger.write_text(text + '{"event": "unheard_of", "time": 1, "trial": "001"}\n')
    assert read_state(play.folder.ledger).trials == play.state.trials

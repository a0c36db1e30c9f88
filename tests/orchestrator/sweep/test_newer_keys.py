"""A stored sweep resumes, and `retrain` skips, when a release adds keys that have defaults."""

import copy
from typing import Any

import pytest
from pydantic import create_model

from orchestrator.config.dotted_keys import flatten, is_within, put
from orchestrator.config.loader import load_config
from orchestrator.config.schema import sections
from orchestrator.config.schema.sections import Section, declare
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.state import SweepState
from orchestrator.retraining.retrain_runs import attempt_fingerprint
from orchestrator.sweep.resume import differences
from tests.support import STORED
from trials.tasks import TASK_NAMES

pytestmark = pytest.mark.slow  # A built-in task's config imports transformers.
SAMPLE = STORED / "format-1" / "unfinished-sweep"
RELEASED = read_state(next(SAMPLE.rglob("ledger.jsonl"))).config


def is_same(stored, today):
    lines = differences(SweepState(config=stored, run_id="linked"), today, {})
    return not lines, attempt_fingerprint(stored, {}) == attempt_fingerprint(today, {})


def without(config, key):
    config, (*outer, name) = copy.deepcopy(config), key.split(".")
    node = config
    for each in outer:
        node = node[each]
    del node[name]
    return config


@pytest.mark.parametrize("task", TASK_NAMES)
def test_each_key_since_the_release_may_be_absent(task):
    today = load_config(SAMPLE / "x.yaml", [f"task={task}"]).resolved()
    known = [*flatten(RELEASED), "data.max_target_length", "data.prefix"]
    known += ["training.margin", "training.similarity_scale"]  # These were options of released tasks.
    newer = [key for key in flatten(today) if not any(is_within(key, each) for each in known)]
    assert {"notify", "recovery.stall_seconds", "search.start_with"} <= set(newer)
    oldest = today
    for key in newer:
        oldest = without(oldest, key)
        assert is_same(without(today, key), today) == is_same(oldest, today) == (True, True), key


Inner = create_model("Inner", __base__=Section, depth=(int, declare(2, "")))
Outer = create_model(
    "Outer", __base__=Section, names=(list[str], declare(list, "")), inner=(Inner, declare(Inner, ""))
)


@pytest.mark.parametrize("section", ["", "search", "model", "mlflow"])
@pytest.mark.parametrize(
    ("kind", "default", "stored", "changed"),
    [
        (float, 0.5, 0.5, 1.0),
        (str | None, None, None, "x"),
        (list[str], list, [], ["x"]),
        (list[int], lambda: [1, 2], [1, 2], []),
        (dict[str, Any], dict, {}, {"a": 1}),
        (dict[str, Any], lambda: {"a": {"b": 1}}, {"a": {"b": 1}}, {"a": {"b": 2}}),
        (Inner | None, None, None, {"depth": 3}),
        (Outer, Outer, {"names": [], "inner": {"depth": 2}}, {"names": [], "inner": {"depth": 3}}),
    ],
)
def test_a_later_releases_key_counts_only_off_its_default(
    monkeypatch, section, kind, default, stored, changed
):
    owner = getattr(sections, f"{section.title() or 'Sweep'}Config")
    field = create_model("Later", added=(kind, declare(default, ""))).model_fields["added"]
    monkeypatch.setitem(owner.model_fields, "added", field)
    for value, expected in ((stored, True), (changed, False)):
        today = copy.deepcopy(RELEASED)
        put(today, f"{section}.added".lstrip("."), value)
        assert is_same(RELEASED, today) == (expected, expected or section == "mlflow")

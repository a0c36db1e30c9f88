import json
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from orchestrator.cluster.memory_cache import MemoryCache, memory_key
from orchestrator.cluster.memory_lookup import MemoryLookup
from orchestrator.ledger.state import Trial
from orchestrator.report.plan import plan_lines
from orchestrator.sweep.dry_run import DryRunController, Finding, expected_seconds, settings_to_probe
from tests.orchestrator.support import collapse, configured, progress
from trials.records import Ended, Measured
from trials.spec import MemoryHint, MemorySpec, TrialSpec

FINDINGS = {"some": "findings"}


@pytest.fixture
def loaded(tmp_path):
    (tmp_path / "sweeps").mkdir()
    return configured(tmp_path, {}, model={"dropout": 0.1}, training={"batch_size": 32})


def spec_of(loaded, params):
    return TrialSpec("script:build", loaded.settings(params), None, "loss", "minimize", "", "", MemorySpec(4))


def hinted(lookup, loaded, number, params=None):
    trial = Trial(f"{number:03}", params or {})
    return trial, lookup.with_hints(trial, spec_of(loaded, trial.params), loaded.settings(trial.params))


@pytest.mark.parametrize(
    ("params", "is_same"),
    [
        ({"training.learning_rate": 1, "training.batch_size": 8, "model.dropout": 0.3}, True),
        ({"model.dropout": 0}, False),
        ({"training.optim": "sgd"}, False),
        ({"training.bf16": True}, False),
        ({"data.max_length": 64}, False),
        ({"own_key": 1}, False),
    ],
)
def test_the_key_holds_all_that_affects_memory_and_no_more(loaded, params, is_same):
    first, second = (memory_key(spec_of(loaded, each), dict(loaded.settings(each))) for each in ({}, params))
    assert (first == second) == is_same


def test_another_limit_or_share_is_another_key(loaded):
    spec = spec_of(loaded, {})
    specs = [spec, replace(spec, gpus=0.5), replace(spec, memory=MemorySpec(limit_bytes=1))]
    assert len({memory_key(each, {}) for each in specs}) == 3


def test_a_measured_collapse_prunes_similar_trials_without_a_device_unless_the_batch_fits(loaded):
    lookup = MemoryLookup(loaded.config.output_dir, lambda tier: True)
    first, _ = hinted(lookup, loaded, 1)
    lookup.record(first, collapse())
    _, records = hinted(lookup, loaded, 2, {"training.learning_rate": 0.1, "training.batch_size": 64})
    assert (records[0].batch_size, records[1].settled_batch_size) == (64, 2)
    assert records[-1].reason == "only 2 rows fit, as trial 001 measured. Raise the limit"
    for number, params in enumerate([{"training.batch_size": 2}, {"model.dropout": 0}], start=3):
        assert isinstance(hinted(lookup, loaded, number, params)[1], TrialSpec)


@pytest.mark.parametrize(("is_uniform", "examples_seen"), [(False, 0), (True, 500)])
def test_a_collapse_on_one_kind_of_device_or_late_in_training_prunes_nothing(
    loaded, is_uniform, examples_seen
):
    lookup = MemoryLookup(loaded.config.output_dir, lambda tier: is_uniform)
    lookup.record(hinted(lookup, loaded, 1)[0], [progress(examples_seen, settled=2), collapse()[-1]])
    assert isinstance(hinted(lookup, loaded, 2)[1], TrialSpec)


def test_this_sweep_trusts_its_measurements_and_the_next_takes_them_as_hints(loaded):
    lookup = MemoryLookup(loaded.config.output_dir, lambda tier: True)
    assert lookup.record(hinted(lookup, loaded, 1)[0], [Measured("T4", FINDINGS)]) == []
    assert hinted(lookup, loaded, 2)[1].memory.known == {"T4": MemoryHint(FINDINGS, True)}
    lookup.record(Trial("002", {}), collapse())
    lookup.cache.save()
    later = MemoryLookup(loaded.config.output_dir, lambda tier: True)
    assert hinted(later, loaded, 1)[1].memory.known == {"T4": MemoryHint(FINDINGS, False)}


@pytest.mark.parametrize(
    ("content", "is_replaced"), [("{torn", True), ("[]", True), ('{"format": 2}', False)]
)
def test_a_cache_that_cannot_be_read_stops_nothing_and_a_newer_one_is_left_alone(
    tmp_path, content, is_replaced
):
    path = tmp_path / "memory-book.json"
    path.write_text(content)
    cache = MemoryCache(tmp_path)
    cache.add_measurements("key", "cpu", FINDINGS)
    cache.save()
    assert (json.loads(path.read_text())["format"] == 1) == is_replaced


def test_a_plan_probes_only_what_bears_on_memory_or_time(tmp_path):
    space = {
        "training.learning_rate": {"min": 1e-5, "max": 1e-3},
        "training.batch_size": [16, 64],
        "data.max_length": {"min": 32, "max": 512},
    }
    loaded = configured(tmp_path, space)
    probed = settings_to_probe(loaded)
    assert [tuple(each.values()) for each in probed] == [
        (1e-5, size, length) for size in (16, 64) for length in (32, 512)
    ]


def test_a_plan_says_which_setting_is_rescued(loaded):
    controller = DryRunController(loaded, SimpleNamespace(say=print))
    records = [replace(progress(10), was_rescued=True), Ended("completed")]
    controller.on_records(controller.next_attempt(), records)
    settings = [asdict(each) for each in controller.findings.values()]
    lines = plan_lines({"settings": settings, "expected_seconds": None, "trials": 1, "trials_at_once": 1})
    assert lines[2].startswith("fits (rescued)")


def test_the_expected_time_counts_collapses_as_free():
    findings = [Finding({}, "splits", seconds=100), Finding({}, "collapses")]
    assert expected_seconds(findings, 20, 2, None) == 500
    assert expected_seconds(findings, 2, 8, None) == 100
    assert expected_seconds(findings, 20, 2, 1) == 60


def test_a_collapse_of_a_setting_that_has_trained_prunes_nothing(loaded):
    lookup = MemoryLookup(loaded.config.output_dir, lambda tier: True)
    lookup.record(hinted(lookup, loaded, 1)[0], [progress(500, settled=8)])
    lookup.record(hinted(lookup, loaded, 2)[0], collapse())
    assert isinstance(hinted(lookup, loaded, 3)[1], TrialSpec)


def test_a_verdict_reaches_a_later_trial_of_another_length(loaded):
    lookup, verdict = MemoryLookup(loaded.config.output_dir, lambda tier: True), {"status": "unsplittable"}
    first, spec = hinted(lookup, loaded, 1, {"data.max_length": 32})
    lookup.record(first, [Measured("cpu", FINDINGS, verdict)])
    assert spec.memory.verdict is None
    assert hinted(lookup, loaded, 2, {"data.max_length": 512})[1].memory.verdict == verdict

"""Findings spare a later run its OOMs and probes, and never change its result."""

import json

import pytest

from tests.trials.batching.support import (
    OomInjector,
    build_model,
    logged,
    make_rows,
    make_trainer,
    once,
    over,
    weight_gap,
)
from trials.batching import BatchCollapsed
from trials.batching.memory.measurements import merge, most_cautious

ROWS = make_rows("bert", 200) + make_rows("bert", 1, lengths=(30, 30))


def over_tokens(most):
    return lambda rows, length: rows * length > most


def short_of_memory(folder, batch=32, tokens=150, **options):
    args = {"per_device_train_batch_size": batch, "max_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
    parts = {"model": build_model("bert", dropout=0.3), "eval_dataset": make_rows("bert", 40, 1)}
    trainer = make_trainer(folder, rows=ROWS, args=args, **parts, **options)
    trainer.injector = OomInjector(trainer, over_tokens(tokens))
    OomInjector(trainer, over_tokens(100), "evaluation")
    return trainer


def run(folder, **options):
    trainer = short_of_memory(folder, **options)
    trainer.train()
    return trainer


@once
def first_run(folder, batch, tokens):
    """Returns a run that had no earlier findings."""
    return run(folder, batch=batch, tokens=tokens)


def assert_same_result(one, other):
    assert (one.settled_batch_size, weight_gap(one, other)) == (other.settled_batch_size, 0)
    assert logged(one, "eval_loss") == logged(other, "eval_loss")


@pytest.mark.parametrize("tokens", [150, 35], ids=["the check fits", "the check does not"])
@pytest.mark.parametrize("batch", [8, 32, 64])
def test_trusted_findings_leave_no_oom_at_any_batch_size(tmp_path, batch, tokens):
    findings = json.loads(json.dumps(first_run(tmp_path, 32, tokens).findings))
    alone = first_run(tmp_path, batch, tokens)
    later = run(tmp_path, batch=batch, tokens=tokens, findings=findings, trust_findings=True)
    assert (later.oom_count, later.findings) == (0, {})
    assert alone.oom_count > 0
    assert_same_result(alone, later)


@pytest.mark.parametrize("earlier_tokens", [20, 90, 150, 300, 10_000])
def test_stale_hints_change_nothing(tmp_path, earlier_tokens):
    earlier = short_of_memory(tmp_path, tokens=earlier_tokens)
    try:
        earlier.train()
    except BatchCollapsed:
        assert earlier_tokens == 20
    alone, hinted = first_run(tmp_path, 32, 150), run(tmp_path, findings=earlier.findings, min_batch_size=10)
    assert_same_result(alone, hinted)
    assert hinted.findings == alone.findings
    if earlier_tokens == 150:
        assert len(hinted.injector.tried) < len(alone.injector.tried)


@pytest.mark.parametrize("limit", ["5KB", "1GB"], ids=["no memory for the weights", "too few rows"])
def test_a_known_collapse_is_raised_without_an_oom(tmp_path, limit):
    first = short_of_memory(tmp_path, min_batch_size=16, memory_limit=limit)
    with pytest.raises(BatchCollapsed) as measured:
        first.train()
    later = short_of_memory(
        tmp_path, min_batch_size=16, memory_limit=limit, findings=first.findings, trust_findings=True
    )
    with pytest.raises(BatchCollapsed, match="an earlier trial") as known:
        later.train()
    assert (known.value.finding, later.oom_count) == (measured.value.finding, 0)


def test_a_late_oom_is_on_record_but_does_not_steer_a_later_run(tmp_path):
    first = make_trainer(tmp_path)
    OomInjector(first, over(6), from_step=3)
    first.train()
    later = make_trainer(tmp_path, findings=first.findings, trust_findings=True)
    later.train()
    assert [bounds["fail"] for bounds in first.findings["training"].values()] == [16]
    assert (first.settled_batch_size, later.settled_batch_size) == (6, 16)


def test_a_probe_has_padding_where_the_longest_rows_are_equally_long(tmp_path):
    """Truncated rows are equally long. Their mask takes memory, which a probe without one would miss."""
    rows = make_rows("bert", 40, lengths=(100, 100)) + make_rows("bert", 40, lengths=(95, 99))
    model = build_model("bert", dropout=0.1)
    args = {"per_device_train_batch_size": 40, "max_steps": 2}
    trainer = make_trainer(tmp_path, model=model, rows=rows, args=args, memory_limit="8MB")
    trainer.train()
    assert trainer.settled_batch_size < 40
    assert "training" not in trainer.findings


def probed(**bounds):
    return {"probe": {"50": bounds}}


@pytest.mark.parametrize(
    ("older", "newer", "merged"),
    [
        ({"fit": 16}, {"fit": 8, "fail": 32}, {"fit": 16, "fail": 32}),
        ({"fit": 20, "fail": 21}, {"fit": 8}, {"fit": 20, "fail": 21}),
        ({"fit": 20, "fail": 21}, {"fit": 21}, {"fit": 21}),
        ({"fit": 20, "fail": 21}, {"fail": 20}, {"fail": 20}),
    ],
)
def test_merging_narrows_and_the_newer_wins_a_contradiction(older, newer, merged):
    before = probed(**older) | {"check": {"9": {"fail": 8}}}
    assert merge(before, probed(**newer)) == before | probed(**merged)
    assert before["probe"] == probed(**older)["probe"]


def test_a_size_fits_a_team_only_if_every_rank_saw_it_fit():
    assert most_cautious([probed(fit=8), probed(fail=1)]) == probed(fail=1)
    assert most_cautious([probed(fit=8), {}]) == {}

"""What a sweep does with a score, a model or a swept key that it cannot trust."""

from dataclasses import replace

import pytest

from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.state import Attempt
from orchestrator.ledger.summary import summarise
from orchestrator.report.final_summary import closing_lines
from orchestrator.report.page.document import report_html
from orchestrator.schedulers import make_scheduler
from orchestrator.tracking.run_updates import PARENT, RunUpdateBuilder
from tests.orchestrator.support import Play, configured, training
from trials.records import Caveat, Ended, Progress, Rejected, Unread


def split(scores, exactness="unverified", settled=1, **fields):
    """The records of a trial with a batch of 10."""
    changes = {"exactness": exactness, "settled_batch_size": settled, **fields}
    return [replace(each, **changes) if isinstance(each, Progress) else each for each in training(scores)]


def played(folder, scripts, inputs=None, **config):
    loaded = configured(folder, {"which": list(range(len(scripts)))}, **config)
    return Play(loaded, inputs=inputs).run(lambda trial: scripts[trial.params["which"]])


def ranking(play):
    return [trial.id for trial in play.state.ranking()]


def printed(play):
    return "\n".join(closing_lines(summarise(play.state, play.folder)))


def runs(play):
    builder = RunUpdateBuilder()
    for event, _ in read_events(play.folder.ledger):
        builder.take(event)
    return builder.pending


def test_an_unverified_trial_ranks_last_and_every_view_says_so(tmp_path):
    inputs = {"code": "c0de", "git commit": "abc123 (dirty)"}
    play = played(tmp_path, [split([0.9]), training([0.5]), split([0.6], "approximate")], inputs)
    assert ranking(play) == ["003", "002", "001"]
    summary, page, logged = (
        summarise(play.state, play.folder),
        report_html(play.state, play.folder),
        runs(play),
    )
    unverified, approximate = summary["best"]["caveats"][:2]
    for caveat, trial, word in ((unverified, "001", "unverified"), (approximate, "003", "approximate")):
        assert caveat.startswith(f"trial {trial} is {word}: ")
        assert all(caveat in view for view in (printed(play), page, logged[PARENT].tags["caveats"]))
        assert f"completed ({word})" in printed(play)
        assert f"</span> {word}</td>" in page
        assert logged[trial].tags["caveats"] == caveat
    assert "caveats" not in logged["002"].tags
    assert summary["inputs"] == inputs
    assert "abc123 (dirty)" in page
    for run in (PARENT, "002"):
        assert (
            logged[run].tags.items() >= {"code_fingerprint": "c0de", "git_commit": "abc123 (dirty)"}.items()
        )


@pytest.mark.parametrize(
    ("first", "workers", "winner"),
    [
        (split([0.9], settled=10), 1, "001"),
        (split([0.9], settled=5), 2, "001"),
        (split([0.9], settled=4), 2, "002"),
        (split([0.9], settled=10, was_split=True), 1, "002"),
        ([*training([0.9, 0.9])[:3], *split([0.9, 0.9])[3:]], 1, "002"),
    ],
    ids=["whole", "whole on each worker", "split on each worker", "evaluation split", "worse late"],
)
def test_only_a_trial_that_was_split_is_penalised(tmp_path, first, workers, winner):
    play = played(tmp_path, [first, training([0.5])], resources={"workers": workers})
    assert (play.state.winner().id, "unverified" in printed(play)) == (winner, winner == "002")


def test_an_unverified_score_reaches_no_target_and_stops_no_verified_trial(tmp_path):
    metric = {"name": "quality", "goal": "maximize", "target": 0.8}
    scripts = [split([0.9, 0.9]), training([0.5, 0.5]), split([0.1, 0.1])]
    play = played(tmp_path, scripts, metric=metric, scheduler="asha")
    assert [each.outcome for each in play.state.trials.values()] == [
        "completed",
        "completed",
        "stopped_early",
    ]


def test_an_unverified_finalist_stays_behind_a_verified_trial_that_was_stopped(tmp_path):
    stopped = [*training([0.2, 0.2])[:3], Ended("stopped_early", "weak")]
    play = played(tmp_path, [split([0.9]), training([0.5]), stopped], search={"finalists": 2})
    assert ranking(play) == ["002", "003", "001"]


def test_an_unverified_trial_is_no_donor_to_a_verified_one(tmp_path):
    loaded = configured(tmp_path, {"training.learning_rate": [0.1, 0.2]}, scheduler="pbt")
    play = Play(loaded)
    for records in (split([0.9, 0.9]), training([0.5, 0.5])):
        play.controller.on_records(play.controller.next_attempt(), records[:3])
    [mutation] = make_scheduler(loaded.config.scheduler).on_round_end(play.state, loaded.config.parameters, 0)
    assert (mutation.trial.id, mutation.donor.id) == ("001", "002")


def checked(play, verdicts):
    """Trial n scores n, and the job that reloads it gives its verdict."""
    while attempt := play.controller.next_attempt():
        verdict = [*verdicts.get(attempt.trial.id, []), Ended("completed")]
        records = training([int(attempt.trial.id)]) if attempt.job == "train" else verdict
        play.controller.on_records(attempt, records)
    play.controller.close()
    return play


def test_a_rejected_model_gives_way_to_the_next(tmp_path):
    verdicts = {"003": [Rejected("it differs")], "002": [Caveat("it is odd")]}
    play = checked(Play(configured(tmp_path, {"x": [0, 1, 2]})), verdicts)
    assert (play.state.status, ranking(play)) == ("completed", ["002", "001"])
    assert "Note:    trial 003 failed: it differs\nNote:    trial 002: it is odd" in printed(play)
    assert (runs(play)["003"].status, runs(play)["003"].tags["reason"]) == ("FAILED", "it differs")
    assert ranking(play.resumed()) == ["002", "001"]


def test_a_sweep_whose_kept_models_are_all_rejected_fails_without_a_winner(tmp_path):
    verdicts = {trial: [Rejected("it differs")] for trial in ("002", "003")}
    play = checked(Play(configured(tmp_path, {"x": [0, 1, 2]}, keep_models=2)), verdicts)
    assert (play.state.status, summarise(play.state, play.folder)["best"]) == ("failed", None)
    assert "Reason: trial 002 is no winner: it differs" in printed(play)
    assert "best_trial" not in runs(play)[PARENT].tags
    assert "No trial gave a usable model" in report_html(play.state, play.folder)


@pytest.mark.parametrize("before", [{"code": "old"}, {"code": "new"}, {}])
def test_a_change_of_code_is_a_caveat_that_names_the_trials(tmp_path, before):
    loaded = configured(tmp_path, {"x": ["a", "b", "c"]})
    play = Play(loaded, inputs=before).run(lambda trial: training([9]), max_records=5)
    play.ledger.close()
    play = Play(loaded, play.folder, {"code": "new"})
    has_changed = before == {"code": "old"}
    checked(play, {"001": [Rejected("it differs", depends_on_code=True)]} if has_changed else {})
    expected = [
        "trial 001: with the changed code, it differs",
        "the code changed during the sweep, so scores may not compare: "
        "trials 001, 002 ran with old, and trials 002, 003 ran with new",
    ]
    assert summarise(play.state, play.folder)["best"]["caveats"] == (expected if has_changed else [])


def leaving_unread(*keys, named=()):
    *records, ended = training([0.5])
    return [*records, Unread(dict.fromkeys(keys, "Did you mean y?"), list(named)), ended]


@pytest.mark.parametrize(("others", "named"), [({"kind": [0, 1]}, []), ({"kind": [0]}, ["x"])])
def test_a_swept_key_that_nothing_reads_fails_the_sweep_after_its_first_trial(tmp_path, others, named):
    loaded = configured(tmp_path, others | {"x": [1, 2, 3]})
    play = Play(loaded).run(lambda trial: leaving_unread("x", named=named))
    line = next(at for at, text in enumerate(loaded.path.read_text().splitlines(), 1) if '"x"' in text)
    assert (play.state.status, play.launched, play.state.winner()) == ("failed", [("001", "train")], None)
    assert f"x.yaml:{line}: " in play.state.reason
    assert play.state.reason.endswith("x: it is swept, but script:build never reads it. Did you mean y?")


@pytest.mark.parametrize("reader", [1, None])
def test_a_key_under_a_condition_is_a_caveat_only_if_no_trial_reads_it(tmp_path, reader):
    def records(trial):
        return leaving_unread("pinned", *["x"] * (trial.params["kind"] != reader), named=["x"])

    play = Play(configured(tmp_path, {"kind": [0, 1], "x": [1, 2, 3], "pinned": [1]})).run(records)
    assert (play.state.status, len(play.state.trials)) == ("completed", 6)
    caveats = summarise(play.state, play.folder)["best"]["caveats"]
    assert ("no trial read x, so its values had no effect. Did you mean y?" in caveats) is (reader is None)
    assert any("try a wider one" in each for each in caveats) is (reader is not None)


def test_a_key_that_only_decides_whether_another_is_swept_need_not_be_read(tmp_path):
    warmup = {"values": [5, 10], "when": {"warms_up": True}}
    loaded = configured(tmp_path, {"warms_up": [False, True], "training.warmup_steps": warmup})
    play = Play(loaded).run(lambda trial: leaving_unread("warms_up"))
    assert (play.state.status, len(play.state.trials)) == ("completed", 3)
    assert not any("no trial read" in each for each in summarise(play.state, play.folder)["best"]["caveats"])


@pytest.mark.parametrize(("unread", "status"), [("scale", "completed"), ("width", "failed")])
def test_of_a_link_only_the_key_that_follows_must_be_read(tmp_path, unread, status):
    loaded = configured(tmp_path, {"scale": [1, 2], "width": {"from": "scale", "times": 64}})
    assert Play(loaded).run(lambda trial: leaving_unread(unread)).state.status == status


def test_a_changed_input_interrupts_the_winners_check_without_a_restart(tmp_path):
    play = Play(configured(tmp_path, {}))
    play.controller.on_records(play.controller.next_attempt(), training([0.5]))
    attempt = play.controller.next_attempt()
    assert attempt == Attempt(play.state.trials["001"], "test")
    play.controller.on_records(attempt, [Ended("failed", "train.csv has changed", "setup")])
    assert play.controller.stopping == ("interrupted", "train.csv has changed")

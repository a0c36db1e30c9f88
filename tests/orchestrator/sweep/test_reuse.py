"""Plays sweeps that reuse earlier ones' trials, with real inputs, ledgers and model folders."""

import json
import shutil
from dataclasses import replace

import pytest

from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.summary import summarise
from orchestrator.preflight.inputs import Inputs
from orchestrator.report.page.history import read_histories
from orchestrator.report.progress import finished_count
from orchestrator.sweep.controller import SweepController
from orchestrator.sweep.reuse import conditions
from orchestrator.sweep.reuse.importing import Reuse
from orchestrator.tracking.run_updates import RunUpdateBuilder
from tests.orchestrator.support import Play, collapse, configured, progress, training
from tests.support import STORED
from trials.records import DeviceUsed, Ended, Evaluated, Rejected, Started
from trials.snapshot import hash_file
from trials.tasks import find_task

pytestmark = pytest.mark.slow  # The inputs' checks import transformers.

STARTED = Started(10, 42, {"data_fingerprint": "rows"}, {}, {"eval_strategy": "epoch", "weight_decay": 0.0})


class Sweep(Play):
    """Saves a model with each score, and rejects a winner whose folder is not the one of its score."""

    started = STARTED  # what a worker says of the Trainer today
    read_ahead = None  # by a job before the trials

    def begin(self, started, store):
        inputs, self.said, self.store = Inputs(self.loaded, store.inputs), [], store
        inputs.check()
        started = replace(started, reads=self.read_ahead or {})
        found = conditions.Conditions(self.loaded, inputs)
        if self.loaded.config.search.reuse and not self.state.config:
            Reuse(self.loaded, found, lambda *_: self.started, self.said.append).begin(
                self.ledger, started, store
            )
        else:
            self.ledger.append(started)
        return SweepController(self.loaded, self.ledger, store, found.of)

    def train(self, trial, score=None):
        score = score or self.loaded.settings(trial.params).get("model.x", 0.5)
        (model := self.store.trial(trial.id) / "model").mkdir(parents=True, exist_ok=True)
        (model / "score.json").write_text(json.dumps({"score": score}))
        (model / "weights").write_text(str(score))
        return [self.started, DeviceUsed(40), *training([score / 2, score])[1:]]

    def checks(self, attempt):
        weights = self.store.trial(attempt.trial.id) / "model" / "weights"
        if weights.exists() and weights.read_text() == str(attempt.trial.score):
            return super().checks(attempt)
        return [Rejected("its model is another"), Ended("failed")]

    def run(self, records_of=None, max_records=None):
        return super().run(records_of or self.train, max_records)

    @property
    def trained(self):
        return [self.state.trials[name].params for name, job in self.launched if job == "train"]

    @property
    def reused(self):
        return [trial.params for trial in self.state.trials.values() if trial.reused_from]

    @property
    def summary(self):
        return summarise(self.state, self.folder)


@pytest.fixture
def sweep(tmp_path):
    (tmp_path / "script.py").write_text("def build(settings): ...\n")
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"row {n},{n % 2}\n" for n in range(60)))

    def sweep(parameters, search=None, **config):
        search = {"reuse": True} | (search or {})
        config = {"data": {"files": {"train": "rows.csv"}}, "search": search} | config
        return Sweep(configured(tmp_path, parameters, **config))

    return sweep


def xs(all_params):
    return [params["model.x"] for params in all_params]


@pytest.mark.parametrize("config", [{}, {"storage": "shared"}])
def test_a_grid_trains_only_its_new_points_and_outlives_the_earlier_sweep(sweep, config):
    old = sweep({"model.x": [0.1, 0.8, 0.3]}, {"reuse": False}).run()
    new = sweep({"model.x": [0.2, 0.3, 0.4, 0.8]}, **config)
    assert new.said == ["Reused 2 earlier trials.", "  1 trial not reused: model.x is outside the space"]
    shutil.rmtree(old.folder.path)
    new = new.run(max_records=9).resumed().run()
    new.store.download(new.state)
    assert (xs(new.reused), xs(new.trained), new.launched[-1]) == ([0.8, 0.3], [0.4], ("001", "test"))
    trials, best = new.summary["trials"], new.summary["best"]
    assert [each["reused_from"] for each in trials] == [f"{old.folder.id}/00{n}" for n in (2, 3)] + [None] * 2
    assert [each["device_seconds"] for each in trials[:3]] == [0, 0, 40]
    assert (new.folder.model("001") / "weights").read_text() == "0.8" and best["test_metrics"]
    assert read_histories(new.folder.ledger)["001"].scores == [(100, 0.4), (200, 0.8)]
    assert finished_count(new.state) == "2 of up to 4 new trials finished, beside 2 reused"
    third = sweep({"model.x": [0.8, 0.2]}, **config).run()
    origins = [each.reused_from for each in third.state.trials.values()]
    assert (origins, third.trained) == ([f"{old.folder.id}/002", f"{new.folder.id}/003"], [])


def test_reused_curves_stop_new_trials_and_leave_them_all_of_max_trials(sweep):
    sweep({"model.x": [0.95, 0.99]}).run()
    new = sweep({"model.x": {"min": 0.1, "max": 0.99}}, {"method": "random", "max_trials": 2}).run()
    assert [each[1] for each in new.results()] == ["completed"] * 2 + ["stopped_early"] * 2


def test_a_stopped_trial_is_reused_where_todays_scheduler_would_stop_it_again(sweep):
    values = [0.9, 0.2, 0.1, 0.95]
    old = sweep({"model.x": values}, scheduler="asha").run()
    assert [each[1] for each in old.results()] == ["completed", *["stopped_early"] * 2, "completed"]
    # Beside the two survivors alone, 0.8 would be stopped.
    new = sweep({"model.x": [*values, 0.8]}, scheduler="asha").run()
    assert new.results() == [*old.results(), ({"model.x": 0.8}, "completed", 0.8)]
    assert xs(new.trained) == [0.8]
    # Those that were ahead of 0.2 have left the space.
    narrow = sweep({"model.x": [0.2, 0.1]}, scheduler="asha")
    assert xs(narrow.reused) == [0.1]
    assert "  1 trial not reused: stopped early, where today's scheduler would let it go on" in narrow.said
    assert xs(sweep({"model.x": values}).run().trained) == [0.2, 0.1]
    assert {each[1] for each in sweep({"model.x": values}, scheduler="asha").results()} == {"completed"}


def test_a_forecast_judges_a_stopped_trial_by_its_progress_and_without_the_diverged(sweep):
    def records(trial):
        x, started = trial.params["model.x"], old.train(trial)[0]
        return [started, *training([x] * 3)[1:-1], Ended("diverged" if x == 0.9 else "completed")]

    old = sweep({"model.x": [0.9, 0.5, 0.2]}, scheduler="forecast")
    old.run(records)
    new = sweep({"model.x": [0.9, 0.5, 0.2]}, scheduler="forecast")
    assert [each[1] for each in new.results()] == ["diverged", "completed", "stopped_early"]
    assert xs(sweep({"model.x": [0.9, 0.2]}, scheduler="forecast").reused) == [0.9]


def test_an_evaluation_inside_an_epoch_matters_only_if_it_gave_the_score(sweep):
    def records(trial):
        x = trial.params["model.x"]
        early, last = (x, 0.1) if x == 0.5 else (0.1, x)
        scores = Evaluated(early, 50, False, early, 100), Evaluated(last, 100, True, x, 100)
        return [old.train(trial)[0], *scores, Ended("completed")]

    space, scheduler = {"model.x": [0.5, 0.6]}, {"type": "median", "grace_epochs": 0.5}
    old = sweep(space, scheduler=scheduler)
    old.run(records)
    new = sweep(space)
    assert xs(new.reused) == [0.6] and "its score is from an evaluation inside an epoch" in new.said[1]
    assert sorted(xs(sweep(space, scheduler=scheduler).reused)) == [0.5, 0.6]


def test_a_trial_that_is_scored_only_at_its_end_is_another_under_a_scheduler(sweep, monkeypatch):
    monkeypatch.setattr(Sweep, "started", replace(STARTED, arguments={"eval_strategy": "no"}))
    sweep({}).run()
    assert "today's scheduler evaluates trials at other points" in sweep({}, scheduler="asha").said[1]


def test_only_results_that_hold_on_any_machine_are_reused(sweep):
    completed = training([0.5])[1:]
    endings = {
        1: [STARTED, Ended("diverged", "the loss was nan")],
        2: collapse(),
        3: [STARTED, Ended("failed", "a bug")],
        4: [STARTED, *completed[:-1], Ended("stopped_early", "time is up")],
        5: [STARTED, replace(STARTED, batch_size=5), *completed],
        6: [STARTED, replace(progress(100), exactness="approximate"), *completed[1:]],
        7: [STARTED, replace(progress(100), exactness="unverified", was_split=True), *completed[1:]],
        8: [STARTED, *completed],
    }
    space = {"model.x": list(endings)}
    sweep(space).run(lambda trial: endings[trial.params["model.x"]], max_records=24)
    new = sweep(space)
    assert new.results() == [({"model.x": 1}, "diverged", None)]
    assert new.said[1].startswith("  3 trials not reused: shrunk, unverified or approximate")
    assert len(new.said) == 6 and "  1 trial not reused: not finished" in new.said


def test_pbt_reuses_nothing_and_its_mutated_trials_are_never_reused(sweep):
    space = {"training.learning_rate": [0.1, 0.9]}
    old = sweep(space, scheduler="pbt")

    def two_rounds(trial):
        records = old.train(trial, trial.params["training.learning_rate"])
        return records if trial.rounds else [*records[:4], Ended("interrupted")]

    old.run(two_rounds)
    assert "pbt trains its whole population" in sweep(space, scheduler="pbt").said[1]
    new = sweep(space)
    assert (new.reused, new.said[1]) == (
        [{"training.learning_rate": 0.9}],
        "  1 trial not reused: mutated by pbt",
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"training": {"seed": 1}}, "training.seed was not set, and is now 1"),
        ({"training": {"weight_decay": 0}}, "training.weight_decay was not set, and is now 0.0"),
        ({"model": {"flag": 1, "lora": {}}}, "model.lora is {} in one config, and not set in the other"),
        ({"model": {"flag": True}}, "model.flag was 1, and is now true"),
        (
            {"metric": {"name": "quality", "goal": "minimize"}},
            "metric.goal was maximize, and is now minimize",
        ),
        ({"resources": {"workers": 2}}, "resources.workers was 1, and is now 2"),
        ("script.py", "the code has changed"),
        ("rows.csv", "the data has changed"),
        ("_own_code", "the orchestrator's training code has changed"),
        ("_library_versions", "torch was "),
        (replace(STARTED, facts={"data_fingerprint": "others"}), "the script's data has changed"),
        (replace(STARTED, reads={"org/model@main": "abc"}), "the script now reads org/model@main"),
        (Ended("failed", "no database"), "the Trainer could not be built to compare its data: no database"),
    ],
)
def test_any_other_difference_is_named(sweep, tmp_path, monkeypatch, change, reason):
    config = {"model": {"flag": 1}}
    sweep({"model.x": [0.5]}, **config).run()
    if isinstance(change, dict):
        config |= change
    elif not isinstance(change, str):
        monkeypatch.setattr(Sweep, "started", change)
    elif change.startswith("_"):
        monkeypatch.setattr(conditions, change, lambda: "new" if change == "_own_code" else {"torch": "9"})
    else:
        (tmp_path / change).write_text((tmp_path / change).read_text() + "#,1\n")
    new = sweep({"model.x": [0.5]}, **config)
    assert (new.reused, new.said[0]) == ([], "Reused no earlier trial.")
    assert new.said[1].startswith(f"  1 trial not reused: {reason}")


def test_what_a_script_reads_by_itself_is_compared_and_a_sample_is_a_caveat(sweep, tmp_path, monkeypatch):
    rows = tmp_path / "rows.csv"
    monkeypatch.setattr(Sweep, "started", replace(STARTED, reads={str(rows): hash_file(rows)[:16]}))
    sweep({}, data={}).run()
    monkeypatch.setattr(Sweep, "started", STARTED)  # A cache now spares it the read.
    for _ in range(2):
        (caveat,) = sweep({}, data={}).run().summary["best"]["caveats"]
        assert caveat.startswith("trial 001: reused, although the config names no data files")
    rows.write_text("changed")
    assert sweep({}, data={}).said[1] == f"  1 trial not reused: {rows} has changed"


def test_a_file_counts_as_read_if_a_job_before_the_trials_has_cached_it(sweep, tmp_path, monkeypatch):
    rows = tmp_path / "rows.csv"
    monkeypatch.setattr(Sweep, "read_ahead", {str(rows): hash_file(rows)[:16]})
    sweep({}, data={}).run()
    monkeypatch.setattr(Sweep, "started", replace(STARTED, reads=Sweep.read_ahead))
    assert sweep({}, data={}).reused == [{}]
    monkeypatch.setattr(Sweep, "started", STARTED)
    rows.write_text("changed")
    assert sweep({}, data={}).said[1] == f"  1 trial not reused: {rows} has changed"


@pytest.mark.parametrize(("args", "reused"), [({"rows": "rows.csv"}, 1), (["--cut", "3"], 0)])
def test_a_scripts_null_argument_is_one_that_was_left_out(sweep, args, reused):
    config = {"task": "script.py", "script": {"args": args}}
    sweep({}, **config).run()
    assert len(sweep({"script.args.cut": [None, 2]}, **config).reused) == reused


def test_a_built_in_task_may_sweep_a_default_link_a_key_and_move_its_files(sweep, tmp_path, monkeypatch):
    # As a chat template does, this input differs between the trials.
    inputs_of = staticmethod(lambda settings: {"template": str(settings["model.lora.rank"])})
    monkeypatch.setattr(find_task("text-classification"), "other_inputs", inputs_of)
    model = {"name": "google/bert_uncased_L-2_H-128_A-2", "lora": {"rank": 8, "alpha": 16}}
    config = {"task": "text-classification", "metric": "accuracy", "model": model}
    scaled = {"learning_rate_scaling": "linear", "reference_batch_size": 16}
    sweep({}, scaled, training={"learning_rate": 0.1}, **config).run()
    moved = (tmp_path / "rows.csv").rename(tmp_path / "moved.csv")
    space = {
        "training.learning_rate": {"min": 0.01, "max": 1},
        "training.weight_decay": [0, 0.1],
        "model.lora.rank": [4, 8],
        "model.lora.alpha": {"from": "model.lora.rank", "times": 2},
    }
    new = sweep(space, scaled, data={"files": "moved.csv"}, **config)
    assert new.reused == [dict(zip(space, (0.1, 0, 8, 16), strict=True))]
    moved.write_text(moved.read_text().replace("row 7,1", "row 7,0"))
    assert sweep(space, scaled, data={"files": "moved.csv"}, **config).said[1].endswith("data has changed")


@pytest.mark.parametrize(("again", "winner"), [(0.6, "002"), (0.1, "003")])
def test_a_winner_without_its_model_is_trained_again_past_any_limit(sweep, again, winner):
    old = sweep({"model.x": [0.5, 0.6, 0.9]}, keep_models=1).run()
    new = sweep({"model.x": [0.5, 0.6, 0.55, 0.2]}, {"max_device_hours": 0.02}, keep_models=1)
    new.run(max_records=7)
    assert (new.store.trial("003") / "model").exists()  # The leader has none, so it takes no place.
    new = new.resumed().run(max_records=4).resumed()
    new.run(lambda trial: new.train(trial, again))
    retrained, best = new.state.trials["002"], new.summary["best"]
    assert (retrained.outcome, retrained.score, retrained.reused_from) == ("completed", again, None)
    assert (best["trial_id"], best["test_metrics"], new.state.status) == (
        winner,
        {"quality": 0.5},
        "completed",
    )
    told = (
        f"trial 002 was trained again for its model, and scored 0.1, where {old.folder.id}/002 had scored 0.6"
    )
    assert (told in best["caveats"]) == (again == 0.1)
    updates = RunUpdateBuilder()
    for event, _ in read_events(new.folder.ledger):
        updates.take(event)
    assert [updates.pending[run].tags["reused_from"] for run in ("001", "002")] == [
        f"{old.folder.id}/001",
        "",
    ]
    assert [each[1] for each in updates.pending["002"].metrics if each[0] == "eval_quality"][-1] == again


def test_the_search_goes_on_if_the_trial_that_had_reached_the_target_now_misses_it(sweep):
    shutil.rmtree(sweep({"model.x": [0.9]}).run().folder.model("001"))
    new = sweep({"model.x": [0.9, 0.85]}, metric={"name": "quality", "goal": "maximize", "target": 0.8})
    new.run(lambda trial: new.train(trial, 0.7 if trial.is_retrained else None))
    assert (xs(new.trained), new.state.winner().id) == ([0.9, 0.85], "002")


def test_a_model_that_was_not_copied_is_not_taken_for_a_damaged_one(sweep):
    old = sweep({"model.x": [0.5, 0.6]}).run()
    (old.folder.model("002") / "weights").write_text("overwritten")
    new = sweep({"model.x": [0.5, 0.6]}, keep_models=1)
    new.run(lambda trial: new.train(trial, 0.1 if trial.id == "002" else None))
    assert new.launched == [("002", "test"), ("002", "train"), ("001", "train"), ("001", "test")]


def test_a_damaged_model_is_trained_again(sweep):
    old = sweep({"model.x": [0.5, 0.6]}).run()
    (old.folder.model("002") / "weights").write_text("overwritten")
    new = sweep({"model.x": [0.5, 0.6]}).run()
    assert new.launched == [("002", "test"), ("002", "train"), ("002", "test")]
    assert (new.state.winner().id, new.summary["best"]["caveats"]) == ("002", [])


def test_finalists_keep_their_reruns_and_get_the_missing_ones(sweep):
    sweep({"model.x": [0.5, 0.6]}, {"finalists": 1, "finalist_seeds": 2}).run()
    new = sweep({"model.x": [0.5, 0.6]}, {"finalists": 2, "finalist_seeds": 3}).run()
    assert new.said == ["Reused 2 earlier trials and 1 seed rerun."]
    assert [tuple(params.values()) for params in new.trained] == [(0.6, 44), (0.5, 43), (0.5, 44)]
    assert (new.state.winner().id, new.state.winner().mean_score) == ("002", pytest.approx(0.6))


def test_released_and_damaged_ledgers_stop_nothing(sweep):
    old = sweep({"model.x": [0.5]}).run()
    lines = old.folder.ledger.read_text().splitlines(keepends=True)
    released = next(STORED.glob("format-1/**/ledger.jsonl")).read_text()
    start = json.dumps(json.loads(lines[0]) | {"time": 1.0}) + "\n"  # With the same line, it would be a copy.
    for name, text in {"1": "junk\n", "2": start + lines[3], "3": released}.items():
        old.folder.path.with_name(name).mkdir()
        (old.folder.path.with_name(name) / "ledger.jsonl").write_text(text)
    new = sweep({"model.x": [0.5]})
    assert xs(new.reused) == [0.5] and "trained by an earlier release" in "".join(new.said)
    assert [line[:35] for line in new.said[:2]] == [f"warning: nothing is reused from x/{n}" for n in (2, 1)]


def test_a_secret_may_change_but_not_a_setting_that_is_only_masked_like_one(sweep):
    def with_model(**model):
        return sweep({"model.x": [0.1], "model.db": [f"db://ada:{model['api_key']}@host"]}, model=model)

    with_model(api_key="letmein99").run()
    assert len(with_model(api_key="rotated77").reused) == 1
    with_model(api_key="letmein99", token="first").run()
    new = with_model(api_key="letmein99", token="last")
    assert not new.reused and "model.token is masked like a secret" in " ".join(new.said)


def test_of_values_that_differ_only_in_a_secret_each_is_reused_only_as_itself(sweep):
    one, two, three = (f"db://ada:letmein{number}@host" for number in (11, 22, 33))
    sweep({"model.db": [one, two]}).run()
    assert not sweep({}, model={"db": three}).reused
    new = sweep({"model.db": [three, one]})
    assert [new.loaded.settings(each)["model.db"] for each in new.reused] == [one]

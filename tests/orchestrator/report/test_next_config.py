"""The config to try next is loaded and run as a user's would be."""

import math
import random

import pytest

from orchestrator.config.loader import load_config
from orchestrator.config.schema.search_space import Range, extremes, fits_in
from orchestrator.report.page.next_config import next_config
from orchestrator.report.page.next_space import Limits, Result, next_space
from tests.orchestrator.report.support import figures_of, page_of, points, stored_sweep
from tests.orchestrator.report.test_winner_config import ODD
from tests.orchestrator.support import Play, collapse, configured, training
from tests.orchestrator.sweep.test_reuse import Sweep
from trials.records import Ended

RATE = "training.learning_rate"
RATES = {"min": 1e-5, "max": 1e-2, "log": True}
RANDOM = {"search": {"method": "random", "max_trials": 16}, "scheduler": "none"}


def built_in(folder, parameters, **config):
    (folder / "train.csv").touch()
    usual = {"task": "text-classification", "model": "some/model", "metric": "accuracy"}
    return configured(folder, parameters, data={"files": "train.csv"}, **usual | config)


def after(play):
    """The next config and what it loads as. It must load without a warning, and hold the winner."""
    made, path = next_config(play.state), play.loaded.path.with_name("next.yaml")
    path.write_text(made.yaml, encoding="utf-8")
    loaded = load_config(path)
    assert loaded.warnings == [] and loaded.config.name == play.loaded.config.name
    best = {key: value for key, value in play.state.winner().params.items() if key not in loaded.links}
    assert fits_in(loaded.config.parameters, best)
    assert dict(loaded.settings(best)) == dict(play.loaded.settings(best))
    return made, loaded


def near(best, sign=1):
    return lambda trial: training([-sign * abs(math.log10(trial.params[RATE] / best))])


@pytest.mark.parametrize(("goal", "sign"), [("maximize", 1), ("minimize", -1)])
@pytest.mark.parametrize(("best", "moves"), [(1e-7, (-1, -1)), (3e-4, (1, -1)), (1, (1, 1))])
def test_a_range_moves_towards_the_best_scores(tmp_path, goal, sign, best, moves):
    play = Play(configured(tmp_path, {RATE: RATES}, metric={"name": "quality", "goal": goal}, **RANDOM))
    config = after(play.run(near(best, sign)))[1].config
    space = config.parameters[RATE]
    assert (space.min - 1e-5) * moves[0] > 0 and (space.max - 1e-2) * moves[1] > 0 and space.log
    assert (config.search.reuse, config.search.seed) == (True, 1)
    assert config.search.start_with == [play.state.winner().params]


def test_a_key_that_does_not_matter_is_seldom_narrowed_and_a_peak_is_never_cut_off():
    rng, space, narrowed = random.Random(0), Range(0.0, 1.0), 0
    for _ in range(200):
        values = [rng.random() for _ in range(20)]
        idle, peaked = (
            sorted(
                (Result(x, weight * (x - 0.4) ** 2 + rng.gauss(0, 0.01)) for x in values),
                key=lambda each: each.loss,
            )
            for weight in (0, 1)
        )
        narrowed += next_space(space, idle, Limits())[0] != space
        new = next_space(space, peaked, Limits())[0]
        assert new != space and 0 <= new.min < 0.4 < new.max <= 1
    assert narrowed < 40


def test_the_usual_space_is_written_out_with_its_link_and_guesses_and_runs(tmp_path):
    lora = {"name": "some/model", "lora": {}}
    play = Play(built_in(tmp_path, "auto", model=lora, search={"max_trials": 5}, scheduler="none"))
    loaded = after(play.run(near(1e-3)))[1]
    winner, spaces = play.state.winner().params, loaded.config.parameters
    assert (spaces[RATE].guess, spaces["model.lora.rank"].guess) == (
        winner[RATE],
        (winner["model.lora.rank"],),
    )
    trials = Play(loaded).run(near(1e-3)).state.trials.values()
    adapters = [loaded.settings(each.params)["model"]["lora"] for each in trials]
    assert [each["alpha"] / each["rank"] for each in adapters] == [2] * 5


@pytest.mark.parametrize(
    ("key", "space", "side", "edge"),
    [
        ("training.batch_size", [1, 2, 4], -1, 1),
        ("training.batch_size", [16, 32, 64], 1, 128),
        ("training.max_steps", [-1, 10, 20], -1, -1),
        ("training.warmup_steps", [0.1, 10, 15], 1, 20),
        ("training.warmup_steps", {"min": 0, "max": 0.9}, 1, 0.95),
        ("training.weight_decay", {"min": 0, "max": 0.1}, -1, 0),
        ("training.adam_beta2", [0.9, 0.99, 0.999], 1, 0.9995),
        ("training.num_train_epochs", {"min": 1, "max": 5, "step": 1}, 1, 7),
        ("model.lora.dropout", {"min": 0.2, "max": 0.6, "step": 0.1}, -1, 0.1),
        ("model.lora.rank", {"min": 1, "max": 64, "log": True}, -1, 1),
        ("data.max_length", [100, 200, 400], 1, 512),
    ],
)
def test_a_key_is_widened_only_to_values_that_it_takes(tmp_path, key, space, side, edge):
    is_grid = isinstance(space, list) or "step" in space
    play = Play(built_in(tmp_path, {key: space}, **({} if is_grid else RANDOM)))
    loaded = after(play.run(lambda trial: training([side * trial.params[key]])))[1]
    assert side * max(side * each for each in extremes(loaded.config.parameters[key])) == edge


def test_a_key_stays_where_the_key_that_follows_it_is_valid(tmp_path):
    parameters = {"training.weight_decay": [0.02, 0.04, 0.08]}
    parameters["model.lora.dropout"] = {"from": "training.weight_decay", "times": 10}
    play = Play(built_in(tmp_path, parameters)).run(lambda trial: training([int(trial.id)]))
    assert after(play)[1].config.parameters["training.weight_decay"].values == [0.02, 0.04, 0.08, 0.09]


def test_conditions_and_odd_texts_survive_and_a_key_of_the_users_is_to_be_checked(tmp_path):
    parameters = {
        "kind": ["deep", "say $${NAME}", ODD],
        "depth": {"values": [1, 2, 3], "when": {"kind": "deep"}},
        "width": {"values": [1, 2, 3], "when": {"kind": "say $${NAME}"}},
    }
    play = Play(configured(tmp_path, parameters)).run(lambda trial: training([trial.params.get("depth", 0)]))
    made, loaded = after(play)
    spaces, before = loaded.config.parameters, play.loaded.config.parameters
    assert (spaces["depth"].values, spaces["depth"].when) == ([1, 2, 3, 4], {"kind": ["deep"]})
    assert (spaces["kind"], spaces["width"]) == (before["kind"], before["width"])
    assert made.yaml.startswith("# Check that your model and code take the new values of depth.")
    assert loaded.config.search.max_trials == 8


def test_a_grid_that_is_all_tried_looks_closer_at_the_key_that_matters(tmp_path):
    play = Play(configured(tmp_path, {RATE: [1e-5, 1e-4, 1e-3], "training.batch_size": [8, 16]}))
    spaces = after(play.run(near(1e-4)))[1].config.parameters
    assert (spaces[RATE].values, spaces["training.batch_size"].values) == ([3e-5, 1e-4, 3e-4], [8, 16])


@pytest.mark.parametrize(
    ("rates", "lengths"),
    [([0.1, 0.2, 0.3], [12, 48]), ([0.2, 0.3], [24, 48, 160])],
    ids=["wider", "all tried"],
)
def test_a_value_that_never_fit_is_not_tried_again(tmp_path, rates, lengths):
    def records_of(trial):
        length, rate = trial.params["length"], trial.params[RATE]
        return (
            collapse() if length == 512 else training([rate * (100 if len(rates) > 2 else 1) + length / 48])
        )

    play = Play(configured(tmp_path, {"length": [12, 48, 512], RATE: rates})).run(records_of)
    assert after(play)[1].config.parameters["length"].values == lengths


@pytest.mark.parametrize(("search", "expected"), [({}, (3, 3)), ({"finalists": 2}, (2, 5))])
def test_with_no_new_setting_left_it_asks_for_more_seeds(tmp_path, search, expected):
    play = Play(configured(tmp_path, {"kind": ["a", "b"]}, search=search))
    search = after(play.run(lambda trial: training([ord(trial.params["kind"])])))[1].config.search
    assert (search.finalists, search.finalist_seeds) == expected


@pytest.mark.parametrize("key", ["training.seed", "script.args.seed"])
def test_a_swept_seed_is_neither_tuned_nor_rerun(tmp_path, key):
    (tmp_path / "train.py").touch()
    play = Play(configured(tmp_path, {key: [1, 2, 3]}, task="train.py"))
    config = after(play.run(lambda trial: training([trial.params[key]])))[1].config
    assert (config.parameters[key].values, config.search.finalists) == ([1, 2, 3], 0)


@pytest.mark.parametrize(
    ("key", "outcome", "values"),
    [
        ("training.optim", "diverged", ["adamw_torch"]),
        ("training.optim", "stopped_early", ["adamw_torch"]),
        ("training.optim", "failed", ["adamw_torch", "sgd"]),
        ("training.num_train_epochs", "stopped_early", [3, 9]),
    ],
)
def test_which_bad_ends_speak_against_a_value(tmp_path, key, outcome, values):
    good, bad = ("adamw_torch", "sgd") if key == "training.optim" else (3, 9)

    def records_of(trial):
        if trial.params[key] == good:
            return training([0.5 + trial.params["x"] % 2 / 10])
        return [*training([0.9 if outcome == "diverged" else 0.1])[:-1], Ended(outcome, f"at {trial.id}")]

    play = Play(configured(tmp_path, {key: [good, bad], "x": [0, 1, 2, 3]})).run(records_of)
    made, loaded = after(play)
    assert loaded.config.parameters[key].values == values
    assert ("4 stopped early" in made.changes[key].reason) == ((outcome, len(values)) == ("stopped_early", 1))


def test_it_trains_only_what_is_new(tmp_path):
    (tmp_path / "script.py").write_text("def build(settings): ...\n")
    first = Sweep(configured(tmp_path, {"model.x": [0.1, 0.2, 0.4]})).run()
    second = Sweep(after(first)[1]).run()
    assert (len(second.reused), second.trained) == (3, [{"model.x": 0.7}])
    page = page_of(second)
    assert "4 completed (3 of the 4 reused)" in page
    assert points(figures_of(page)["cost"]["data"][0])[:2] == [(0, 0.4), (40 / 3600, 0.7)]


def test_a_target_that_was_reached_does_not_end_the_next_sweep_at_once(tmp_path):
    metric = {"name": "quality", "goal": "maximize", "target": 0.5}
    play = Play(configured(tmp_path, {RATE: RATES}, metric=metric, **RANDOM))
    loaded = after(play.run(lambda trial: training([0.6])))[1]
    assert len(play.state.trials) == 1 and loaded.config.metric.target is None
    assert loaded.config.parameters == play.loaded.config.parameters


def test_a_population_keeps_its_ranges_and_reuses_nothing(tmp_path):
    play = Play(configured(tmp_path, {RATE: RATES}, search={"max_trials": 6}, scheduler="pbt"))
    play.run(lambda trial: [*near(1)(trial)[:-1], Ended("completed" if trial.rounds else "interrupted")])
    loaded = after(play)[1]
    assert loaded.config.parameters == play.loaded.config.parameters and not loaded.config.search.reuse
    assert Play(loaded).controller.next_attempt() is not None


def test_a_sweep_of_the_first_release_gets_one_too(tmp_path):
    state, _ = stored_sweep(tmp_path, "unfinished-sweep")
    (tmp_path / "model").mkdir()
    (tmp_path / "train.jsonl").touch()
    made = next_config(state)
    (tmp_path / "next.yaml").write_text(made.yaml.replace("/project", str(tmp_path)))
    search = load_config(tmp_path / "next.yaml").config.search
    assert search.start_with == [state.winner().params] and "cannot be reused" in made.about[-1]


def test_the_page_says_why_there_is_none(tmp_path):
    lost = Play(configured(tmp_path, {"x": [1, 2]})).run(lambda trial: collapse())
    alone = Play(configured(tmp_path, {"x": [1]})).run(lambda trial: training([0.5]))
    assert "There is none without a winner" in page_of(lost) and "Nothing was swept" in page_of(alone)


def test_it_keeps_variables_and_relative_paths_and_so_moves_with_the_project(tmp_path, monkeypatch):
    for name in ("a", "b", "rows"):
        (tmp_path / "here" / name).mkdir(parents=True)
        (tmp_path / "here" / name / "train.csv").touch()
    (tmp_path / "here/x.yaml").write_text(
        """
        task: text-classification
        data: {files: [a/train.csv, "${ROWS}/train.csv"]}
        training:
          num_train_epochs: ${EPOCHS:-2}
        parameters:
          model.name: [./a, ./b]
          training.learning_rate: {min: 1e-5, max: 1e-2, log: true}
          training.seed: {values: [1, 2], when: {model.name: ./b}}
        search: {method: random, max_trials: 4, seed: "${SEED:-7}"}
        """
    )
    monkeypatch.setenv("ROWS", "rows")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    play = Play(load_config(tmp_path / "here/x.yaml")).run(near(1e-3))
    assert str(tmp_path) not in (made := after(play)[0]).yaml

    there = (tmp_path / "here").rename(tmp_path / "there")
    monkeypatch.setenv("ROWS", "b")
    monkeypatch.setenv("EPOCHS", "5")
    loaded = load_config(there / "next.yaml")
    settings = loaded.settings(loaded.config.search.start_with[0])
    assert settings["data"]["files"]["train"] == [str(there / name / "train.csv") for name in "ab"]
    assert settings["model"]["name"].startswith(str(there)) and settings["training"]["num_train_epochs"] == 5
    assert (loaded.config.output_dir, loaded.config.search.seed, made.limits) == (there / "sweeps", 8, [])
    assert loaded.config.mlflow.tracking_uri == f"sqlite:///{there}/sweeps/mlflow.db"


def test_a_secret_comes_back_only_as_its_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://ada:hunter2@127.0.0.1:9")
    kept = {"token": "${KEY}", "db": "postgres://ada:${KEY}@host/x", "licence": "${KEY}"}
    lost = {"password": "${KEY:-letmein}", "secret": "letmein", "mirror": "https://ada:letmein@${KEY}/x"}
    play = Play(configured(tmp_path, {"x": [1, 2]}, model=kept | lost)).run(lambda trial: training([0.5]))
    made = next_config(play.state)
    assert all(f'{name}: "{text}"' in made.yaml for name, text in kept.items())
    assert made.limits[-1].endswith("in place of *** in model.password, model.secret, model.mirror.")
    assert "ada:hunter2" not in made.yaml and "letmein" not in play.folder.ledger.read_text()

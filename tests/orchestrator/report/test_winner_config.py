"""The winner's config is loaded as a user's would be, and must give the winner's settings."""

import pytest

from orchestrator.config.loader import load_config
from orchestrator.config.schema.search_space import grid
from orchestrator.report.page.history import read_histories
from orchestrator.report.page.winner_config import reproduction
from tests.end_to_end.support import REPOSITORY
from tests.orchestrator.support import Play, configured, training
from trials.records import Ended, Started

ODD = [
    "007",
    "yes",
    "null",
    "0,5",
    "1e-3",
    "a: b #c",
    "$${HOME}",
    "$$${x",
    "",
    " é\n\t",
    "a:",
    None,
    1e-05,
    True,
]


def reproduced(play, warned_of=()):
    """The reproduction, the config that it loads as, and the settings of that config's only trial."""
    winner = play.state.winner()
    made = reproduction(play.state, winner, read_histories(play.folder.ledger)[winner.id])
    path = play.loaded.path.with_name("winner.yaml")
    path.write_text(made.yaml, encoding="utf-8")
    loaded = load_config(path)
    (params,) = grid(loaded.config.parameters)
    assert loaded.config.search.max_trials == 1
    assert [each.split(": ")[1] for each in loaded.warnings] == list(warned_of)
    return made, loaded.config, dict(loaded.settings(params))


def winners_settings(play):
    return dict(play.loaded.settings(play.state.winner().params))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw_torch"])
def test_a_built_in_task_with_conditions_and_a_scaled_rate(tmp_path, optimizer):
    (tmp_path / "train.csv").touch()
    parameters = {
        "training.optim": ["sgd", "adamw_torch"],
        "training.batch_size": [128],
        "training.learning_rate": {"min": 1e-5, "max": 1e-3, "log": True},
        "training.optim_kwargs.momentum": {"values": [0.5, 0.9], "when": {"training.optim": "sgd"}},
        "model.lora.rank": [4, 8],
        "model.name": ["some/model", "other/model"],
    }
    loaded = configured(
        tmp_path,
        parameters,
        task="text-classification",
        data={"files": "train.csv", "max_length": 64},
        metric="accuracy",
        search={"max_trials": 6, "learning_rate_scaling": "sqrt", "finalists": 1, "max_minutes": 60},
        memory={"limit": "1GB", "min_batch_size": 4},
    )
    play = Play(loaded).run(lambda trial: training([float(trial.params["training.optim"] == optimizer)], 128))
    made, config, settings = reproduced(play)
    assert settings == winners_settings(play) and made.limits == []
    assert settings["training"]["learning_rate"] == 2 * play.state.winner().params["training.learning_rate"]
    assert ("optim_kwargs" in settings["training"]) == (optimizer == "sgd")
    for section in ("task", "metric", "scheduler", "memory", "resources", "mlflow", "output_dir"):
        assert getattr(config, section) == getattr(loaded.config, section)
    assert (config.name, config.search.finalists) == ("x-winner", 0)


def test_a_custom_trainer_with_odd_values_and_a_pinned_key(tmp_path):
    parameters = {"prompt": ["say $${NAME}", "other"], "pinned": [1, 2], "listed": [ODD]}
    model = {"odd": ODD, "revision": None, "$${key} 1": {"x": "$${HOME}"}}
    path = configured(tmp_path, parameters, model=model, training={"batch_size": 32}).path
    play = Play(load_config(path, ["pinned=$${7}"])).run(lambda trial: training([0.5], 32))
    settings = reproduced(play)[2]
    assert settings == winners_settings(play)
    assert (settings["prompt"], settings["pinned"]) == ("say ${NAME}", "${7}")


def test_a_linked_key_has_the_value_that_the_winner_had(tmp_path):
    parameters = {"rank": [4, 8], "alpha": {"from": "rank", "times": 2}}
    play = Play(configured(tmp_path, parameters)).run(lambda trial: training([trial.params["rank"]]))
    settings = reproduced(play)[2]
    assert settings == winners_settings(play) and (settings["rank"], settings["alpha"]) == (8, 16)


def test_the_quickstart(tmp_path):
    path = tmp_path / "quickstart.yaml"
    path.write_text((REPOSITORY / "configs" / path.name).read_text())
    play = Play(load_config(path, [f"output_dir={tmp_path}"])).run(lambda trial: training([0.5], 16))
    made, _, settings = reproduced(play)
    assert settings == winners_settings(play) and "null" not in made.yaml


def test_a_shrunk_winner_keeps_the_batch_and_the_rate_that_it_trained_with(tmp_path):
    loaded = configured(
        tmp_path,
        {"training.batch_size": [64]},
        training={"learning_rate": 0.1},
        search={"learning_rate_scaling": "linear"},
        memory={"on_oom": "shrink"},
    )
    made, config, settings = reproduced(
        Play(loaded).run(lambda trial: [Started(64, 0, {}), *training([1], 20)])
    )
    assert (settings["training"], config.memory.on_oom) == ({"batch_size": 20, "learning_rate": 0.2}, "split")
    assert "asked for a batch of 64 and shrank to 20" in made.limits[0]


def test_a_mutated_winner_is_said_to_be_out_of_reach(tmp_path):
    parameters = {"training.learning_rate": {"min": 0.01, "max": 1}}
    play = Play(configured(tmp_path, parameters, search={"max_trials": 2}, scheduler="pbt"))

    def records_of(trial):
        if trial.rounds:
            return training([0.9 if trial.is_mutated else 0.5])
        return [*training([int(trial.id) / 10])[:-1], Ended("interrupted")]

    made, config, settings = reproduced(play.run(records_of))
    assert play.state.winner().is_mutated and settings == winners_settings(play)
    assert (
        made.yaml.startswith("# This cannot reproduce trial 001") and "weights of trial 002" in made.limits[0]
    )
    assert config.scheduler.type != "pbt"


def test_secrets_stay_out_and_are_asked_for(tmp_path):
    mlflow = {"tracking_uri": "http://ada:hunter2@127.0.0.1:1"}
    play = Play(configured(tmp_path, {}, model={"token": "hunter2"}, mlflow=mlflow))
    made = reproduced(play.run(lambda trial: training([0.5])), warned_of=["model.token"])[0]
    assert "hunter2" not in made.yaml and "in model.token, mlflow.tracking_uri" in made.limits[0]

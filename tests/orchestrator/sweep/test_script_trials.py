"""Checks what the head node decides for a script's trials, with made-up records."""

import pytest

from orchestrator.cluster.loss_verdicts import LossVerdicts
from orchestrator.cluster.memory_cache import memory_key
from orchestrator.ledger.event_log import read_events
from orchestrator.sweep.dry_run import settings_to_probe
from orchestrator.sweep.smoke.head_node import HeadNode
from orchestrator.sweep.smoke.settings import distinct_settings, without_gpu
from orchestrator.tracking.run_updates import PARENT, RunUpdateBuilder
from tests.orchestrator.report.test_winner_config import ODD, reproduced, winners_settings
from tests.orchestrator.support import Play, configured, training
from trials.records import Ended, Notice, Started, Unread
from trials.spec import TrialSpec

RANGE = {"min": 1e-5, "max": 1e-3, "log": True}


@pytest.fixture
def scripted(tmp_path):
    (tmp_path / "train.py").touch()
    return lambda parameters, **config: configured(tmp_path, parameters, task="train.py", **config)


def test_a_rate_costs_no_probe_and_any_other_range_its_two_bounds(scripted):
    space = {"script.args.lr": RANGE, "script.env.WEIGHT_DECAY": RANGE, "script.env.MARGIN": RANGE}
    loaded = scripted(space | {"script.args.epochs": [1, 2, 3]})
    assert len(distinct_settings(loaded)) == 2
    assert len(settings_to_probe(loaded)) == 2 * 3


@pytest.mark.parametrize(
    ("key", "values", "shares_memory", "shares_verdict"),
    [
        ("script.args.optim.lr", [0.1, 0.2], True, True),
        ("script.args.backbone.lr", [0, 0.2], False, False),
        ("script.args.max_seq_length", [64, 512], False, True),
        ("script.env.MIX", [0.5, 1.0], False, False),
        ("script.args.group_size", [1, 4], False, False),
        ("script.args.use_dropout", ["no", "yes"], False, False),
    ],
)
def test_trials_share_only_what_their_values_cannot_change(
    scripted, key, values, shares_memory, shares_verdict
):
    loaded = scripted({key: values})
    first, second = (dict(loaded.settings({key: each})) for each in values)
    spec = TrialSpec("train.py", loaded.settings({}), None, "m", "maximize", "d", "c")
    assert (memory_key(spec, first) == memory_key(spec, second)) == shares_memory
    for status in ("exact", "unsplittable"):
        verdicts = LossVerdicts()
        verdicts.add("train.py", first, {"status": status})
        assert bool(verdicts.known("train.py", second)) == shares_verdict


def test_the_smoke_test_knows_the_scripts_model_and_its_gpu_switches(scripted, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "config.json").write_text('{"model_type": "bert"}')
    loaded = scripted({}, script={"args": {"model_name_or_path": "base", "bf16": True}})
    assert HeadNode(loaded, None, tmp_path).count_parameters(loaded.settings({})) > 10**8
    assert without_gpu(loaded.settings({})) == {"script.args.bf16": False}


@pytest.mark.parametrize(
    ("script", "key"),
    [
        ({"args": {"seed": 7}}, "script.args.seed"),
        ({"args": ["--seed", "7"]}, "script.args.seed"),
        ({"env": {"SEED": 7}}, "script.env.SEED"),
    ],
)
def test_a_finalists_reruns_change_the_scripts_own_seed_too(scripted, script, key):
    play = Play(scripted({}, script=script, search={"finalists": 1})).run(lambda trial: training([0.5]))
    reruns = [params for params, *_ in play.results()[1:]]
    assert reruns == [{key: seed, "training.seed": seed} for seed in (8, 9)]


def test_a_swept_variable_that_is_never_read_fails_the_sweep(scripted):
    unread = Unread({"script.env.LR": "Name another"}, [])
    play = Play(scripted({"script.env.LR": [1, 2]})).run(lambda trial: [unread, *training([0.5])])
    assert (play.state.status, len(play.state.trials)) == ("failed", 1)
    assert "script.env.LR: it is swept, but train.py never reads it" in play.state.reason


def test_the_records_have_each_trials_values_and_no_secret(scripted):
    script = {"args": {"width": 1, "hub_token": "hunter2"}, "env": {"VERSION": "1.10"}}
    quoted = "unrecognized arguments: --hub_token hunter2"
    play = Play(scripted({"script.args.width": [8]}, script=script))
    play.run(lambda trial: [Notice(quoted), Ended("failed", quoted, "crash")])
    assert "--hub_token ***" in play.state.trials["001"].reason
    assert "hunter2" not in play.folder.ledger.read_text()
    updates = RunUpdateBuilder()
    for event, _ in read_events(play.folder.ledger):
        updates.take(event)
    params = {
        run: {k: v for k, v in each.params.items() if k.startswith("script.")}
        for run, each in updates.pending.items()
    }
    assert params == {
        PARENT: {},
        "001": {"script.args.width": "8", "script.args.hub_token": "***", "script.env.VERSION": "1.10"},
    }


@pytest.mark.parametrize("args", [{"odd": ODD, "optim": {"lr": 1, "b": 2}}, ["--odd", *map(str, ODD), "a=1"]])
def test_the_winners_config_gives_the_script_the_same_values(scripted, args):
    space = {"script.args.optim.lr": RANGE, "script.env.V": ["1.10"], "training.beta": [0.1]}
    loaded = scripted(space, script={"args": args, "env": {"ON": True}}, search={"max_trials": 1})
    play = Play(loaded).run(lambda trial: training([0.5]))
    assert reproduced(play)[2] == winners_settings(play)


def test_a_shrunk_winners_batch_replaces_the_scripts_arguments(scripted):
    args = ["--gradient_accumulation_steps", "2"]
    space = {"script.args.per_device_train_batch_size": [32]}
    play = Play(scripted(space, script={"args": args}, memory={"on_oom": "shrink"}))
    settings = reproduced(play.run(lambda trial: [Started(64, 0, {}), *training([1], 20)]))[2]
    assert settings["training"] == {"batch_size": 20}
    assert settings["script"]["args"] == dict.fromkeys(
        ["gradient_accumulation_steps", "per_device_train_batch_size"]
    )

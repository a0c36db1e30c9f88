import json

import pytest

from orchestrator.config.schema.search_space import grid
from orchestrator.config.validation import links
from orchestrator.sweep.dry_run import DryRunController
from orchestrator.sweep.smoke.settings import distinct_settings

LORA = "parameters:\n  model.lora.alpha: {from: model.lora.rank, times: 2}\n  model.lora.rank: [4, 16]"
BUILD, SCRIPT = "task: my_module:build\n", "task: train.py\n"


def space(*entries):
    return "parameters:\n  " + "\n  ".join(entries)


def values_of(loaded, key):
    return [loaded.settings(params).get(key) for params in grid(loaded.config.parameters)]


def test_a_link_is_in_the_settings_and_the_record_but_not_in_the_space(load):
    loaded = load(LORA)
    assert list(loaded.config.parameters) == ["model.lora.rank"] and loaded.config.search.max_trials == 2
    assert values_of(loaded, "model.lora.alpha") == [8, 32]
    stale = {"model.lora.alpha": 1, "model.lora.rank": 16}
    assert loaded.with_links(stale) == {"model.lora.rank": 16, "model.lora.alpha": 32}
    assert loaded.settings(stale)["model.lora.alpha"] == 1
    assert loaded.resolved()["parameters"]["model.lora.alpha"] == {"from": "model.lora.rank", "times": 2}
    assert str(loaded.error("model.lora.alpha", "bad")) == "configs/x.yaml:2: model.lora.alpha: bad"
    assert load(json.dumps(loaded.resolved()).encode()).links == loaded.links


@pytest.mark.parametrize(
    ("task", "source", "key", "times", "expected"),
    [
        (BUILD, "[0.1, 0.7]", "training.weight_decay", 3, [0.3, 2.1]),
        (BUILD, "{min: 1e-5, max: 3e-5, step: 2e-5}", "b", 0.1, [1e-6, 3e-6]),
        (BUILD, "[128, 256]", "b", 0.015625, [2, 4]),
        (BUILD, "[1, 2]", "b", 0.5, [0.5, 1.0]),
        (BUILD, "[1, 2]", "b", -1, [-1, -2]),
        (BUILD, "[0, 0.3, x, true, [1]]", "b", 1, [0, 0.3, "x", True, [1]]),
        (BUILD, "[0.5, 2.0]", "training.batch_size", 16, [8, 32]),
        (BUILD, "[1, 2]", "training.num_train_epochs", 1, [1.0, 2.0]),
        (BUILD, "[1, 2]", "training.warmup_steps", 0.05, [0.05, 0.1]),
        (BUILD, "[1, 2]", "training.optim_args", 1, ["1", "2"]),
        (SCRIPT, "[0.10, 1e-5]", "script.env.B", 3, [0.3, 3e-5]),
        (SCRIPT, "[0.10, 007, true]", "script.env.B", 1, ["0.10", "007", "true"]),
    ],
)
def test_values_have_their_own_keys_type_and_no_stray_digits(load, task, source, key, times, expected):
    name = "a" if task == BUILD else "script.args.a"
    loaded = load((task + space(f"{name}: {source}", f"{key}: {{from: {name}, times: {times}}}")).encode())
    assert (repr(values_of(loaded, key)), loaded.warnings) == (repr(expected), [])


@pytest.mark.parametrize("key", ["training.batch_size", "training.warmup_steps"])
@pytest.mark.parametrize("source", ["[10, 25]", "{min: 10, max: 30}", "{min: 10.0, max: 30.0}"])
def test_a_whole_number_is_rounded_with_a_warning(load, source, key):
    loaded = load(space(f"model.config.a: {source}", f"{key}: {{from: model.config.a, times: 0.1}}"))
    assert repr(loaded.with_links({"model.config.a": 25})[key]) == "3"
    (warning,) = loaded.warnings
    assert warning.startswith(f"configs/x.yaml:3: parameters.{key}: 0.1 times model.config.a is not always")


def test_links_chain_in_any_order_over_a_range(load):
    entries = "c: {from: b, times: 10}", "b: {from: a, times: 3}", "a: {min: 0.01, max: 1, log: true}"
    assert load(BUILD + space(*entries)).with_links({"a": 0.07}) == {"a": 0.07, "b": 0.21, "c": 2.1}


def test_where_a_source_is_not_swept_its_fixed_value_is_followed_if_it_has_one(load):
    entries = "a: [x, y]", "model.b: {values: [3], when: {a: x}}", "model.c: {from: model.b, times: 2}"
    text = BUILD + space(*entries, "d: {from: model.c, times: 10}")
    assert values_of(load(f"model: {{b: 1}}\n{text}"), "d") == [60, 20]
    assert values_of(load(f"model: {{c: 5}}\n{text}"), "d") == [60, 50]
    loaded = load(f"model: {{}}\n{text}")
    assert loaded.with_links({"a": "y", "model.c": 6}) == {"a": "y"}
    assert load(f"model: {{}}\n{text}", "a=y").links == {}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.lora.rank=3"], [6]),
        (["model.lora.alpha=5"], [5, 5]),
        (["parameters.model.lora.rank=null"], [16]),
        (["parameters.model.lora.alpha.times=0.5"], [2, 8]),
        (["parameters.model.lora.alpha.from=training.batch_size"], [64, 64]),
        (["parameters.model.lora.alpha.values=[7]"], [7, 7]),
        (["parameters.model.lora.rank.from=data.max_length"], [256]),
        (["model.lora=null"], [None]),
    ],
)
def test_overrides(load, overrides, expected):
    assert values_of(load(LORA, *overrides), "model.lora.alpha") == expected


def test_a_pinned_key_with_no_place_in_the_config_is_followed(load):
    assert values_of(load(BUILD + space("a: [1, 2]", "b: {from: a, times: 2}"), "a=4"), "b") == [8]
    listed = SCRIPT + "script: {args: [--n, 1]}\n" + space("script.args.b: {from: script.args.a}")
    script = load(listed.encode(), "script.args.a=4").settings({})["script"]
    assert (script["args"], script["argv"]) == ({"a": 4, "b": 4}, ["--n", "1"])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("training.seed: {times: 2}", "got {times}, but a link is {from: KEY, times: N}"),
        ("training.seed: {from: data.seed, guess: 1}", "got {from, guess}, but a link is"),
        ("training.seed: {from: [data.seed]}", "seed.from: got a list, but it must be text"),
        (
            "training.seed: {from: data.sed}",
            "'data.sed' cannot be followed: no such setting. Did you mean seed?",
        ),
        ("training.seed: {from: data.seed, times: 0}", "times: 0 would give every trial the same value"),
        ("training.seed: {from: data.seed, times: x2}", "times: got 'x2', but it must be a number"),
        ("training.seed: {from: training.seed}", "cycle: training.seed from training.seed"),
        ("data.seed: {from: training.seed}\n  training.seed: {from: data.seed}", "the links form a cycle"),
        ("data.seed: {from: training.seed}", "training.seed has no value to follow. Set it, or sweep it"),
        ("data.seed: {from: model.name}", "where model.name is 'org/tiny', got 'org/tiny', but it must be a"),
        ("data.seed: {from: model.name, times: 2}", "may be 'org/tiny', which is no number to multiply"),
        ("training.bf16: {from: data.seed, times: 2}", "training.bf16 is not a number, so it cannot take"),
        ("model.revision: {from: data.seed}\n  data.seed: {min: 1, max: 9}", "cannot follow a range"),
        ("model.config.a: {from: data.max_length, times: 1e308}", "times data.max_length is too large"),
        ("data.seed: {from: model.lora.rank}\n  model.lora: [{}]", "overlaps the swept model.lora"),
        (
            "model.lora.dropout: {from: training.weight_decay, times: 4}\n"
            "  training.weight_decay: {min: 0, max: 0.3}",
            "dropout: where training.weight_decay is 0.3, got 1.2, but it must be under 1",
        ),
        ("model.lora.rank: {from: data.max_length, times: 0.001}", "got 0, but it must be at least 1"),
        (
            "data.seed: {values: [1], when: {training.seed: 1}}\n  training.seed: {from: data.max_length}",
            "linked",
        ),
    ],
)
def test_bad_links(refusal, entry, message):
    (line,) = refusal(space(entry)).splitlines()
    assert line.startswith("configs/x.yaml:2: parameters.") and message in line


def test_a_secret_is_not_copied_into_the_record(refusal):
    script = (
        SCRIPT + "script: {env: {HF_TOKEN: hunter22}}\n" + space("script.args.a: {from: script.env.HF_TOKEN}")
    )
    built = BUILD + "model: {api_key: hunter22}\n" + space("a: {from: model.api_key}")
    for message in (refusal(script.encode()), refusal(built)):
        assert "holds a secret" in message and "hunter22" not in message


def test_a_linked_key_is_checked_against_other_keys_like_a_swept_one(load, refusal):
    seeds = space("data.seed: [1, 2]", "training.seed: {from: data.seed}")
    assert "training.seed cannot be swept too" in refusal(f"{seeds}\nsearch: {{finalists: 2}}")
    rates = space(
        "script.args.learning_rate: [0.1]", "training.learning_rate: {from: script.args.learning_rate}"
    )
    assert "would overrule the script's learning_rate" in refusal((SCRIPT + rates).encode())
    rate = space("model.config.a: [0.1]", "training.learning_rate: {from: model.config.a}")
    scaled = load(f"{rate}\nsearch: {{learning_rate_scaling: linear, reference_batch_size: 16}}")
    assert values_of(scaled, "training.learning_rate") == [0.2]


def test_under_pbt_only_what_can_change_follows_what_is_mutated(load, refusal):
    text = "scheduler: pbt\n" + space("training.learning_rate: [0.1]", "KEY: {from: training.learning_rate}")
    assert load(text.replace("KEY", "training.weight_decay")).links
    assert "this key cannot follow" in refusal(text.replace("KEY", "model.lora.alpha"))


def test_a_link_from_a_batch_that_may_shrink_is_warned_of(load):
    text = space("training.learning_rate: {from: training.batch_size, times: 1e-5}")
    assert load(text).warnings == []
    (warning,) = load(text, "memory.on_oom=shrink").warnings
    assert "training.learning_rate: a trial whose batch shrinks keeps the value" in warning


def test_the_number_of_linked_values_is_limited(refusal, monkeypatch):
    monkeypatch.setattr(links, "MAX_LINKED_VALUES", 1)
    assert "more values than the limit" in refusal(LORA)


def test_the_smoke_test_and_the_plan_try_what_bears_on_memory_through_a_link(load):
    decay, rate = "training.weight_decay: [1, 2]", "training.learning_rate: [0.1, 0.2]"
    loaded = load(space(decay, rate, "data.max_length: {from: training.weight_decay, times: 64}"))
    assert [loaded.settings(each)["data.max_length"] for each in distinct_settings(loaded)] == [64, 128]
    assert [each.params for each in DryRunController(loaded, None).findings.values()] == [
        {"training.weight_decay": 1, "data.max_length": 64},
        {"training.weight_decay": 2, "data.max_length": 128},
    ]

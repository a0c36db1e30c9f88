import json
import random

import pytest

from orchestrator.config.loader import load_config
from orchestrator.config.schema.search_space import Choice, Range, corners, fits_in, grid, grid_size

CONDITIONAL = """
parameters:
  training.optim: [adamw_torch, sgd]
  training.optim_kwargs.momentum: {values: [0.5, 0.9], when: {training.optim: sgd}}
  training.weight_decay: {min: 0, max: 0.35, step: 0.1, when: {training.optim: [adamw_torch]}}
"""


def test_a_grid_sweeps_a_conditional_key_only_where_it_applies(load):
    config = load(CONDITIONAL).config
    assert [tuple(each.values()) for each in grid(config.parameters)] == [
        *(("adamw_torch", decay) for decay in (0, 0.1, 0.2, 0.3)),
        ("sgd", 0.5),
        ("sgd", 0.9),
    ]
    assert (config.search.method, config.search.max_trials) == ("grid", 6)


def test_pinning_the_deciding_key_settles_its_conditions(load):
    parameters = load(CONDITIONAL, "training.optim=sgd").config.parameters
    assert parameters == {"training.optim_kwargs.momentum": Choice([0.5, 0.9])}


def test_the_resolved_config_keeps_conditions_and_steps(load, folder):
    loaded = load(CONDITIONAL)
    (folder / "again.yaml").write_text(json.dumps(loaded.resolved()))
    assert load_config(folder / "again.yaml").config.parameters == loaded.config.parameters


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "parameters: {training.seed: {values: [1], when: {training.optim: sgd}}}",
            "must be listed above it",
        ),
        (CONDITIONAL.replace("optim: sgd}", "optim: adafactor}"), "adafactor, which is not among its values"),
        (
            CONDITIONAL.replace("{training.optim: sgd}", "{training.optin: sgd}"),
            "Did you mean training.optim?",
        ),
        (CONDITIONAL.replace("{training.optim: sgd}", "sgd"), "must map swept keys to values"),
        ("parameters: {training.batch_size: {min: 8, max: 32, step: 2.5}}", "its step must be one too"),
        (
            "parameters: {training.batch_size: {min: 8, max: 32, step: 8, log: true}}",
            "a log range takes no step",
        ),
        ("parameters: {training.batch_size: {min: 8, max: 32, step: 0}}", "must be above 0"),
        ("parameters: {training.weight_decay: {min: 0, max: 1, step: 1e-12}}", "more points than the limit"),
        ("search: {learning_rate_scaling: sqrt}", "set or sweep training.learning_rate"),
        ("search: {finalists: 2}\nparameters: {training.seed: [1, 2]}", "training.seed cannot be swept too"),
    ],
)
def test_a_space_that_cannot_work_is_refused(refusal, text, message):
    assert message in refusal(text)


@pytest.mark.parametrize(("rule", "rate"), [("none", 1e-3), ("linear", 4e-3), ("sqrt", 2e-3)])
def test_the_learning_rate_can_grow_with_the_batch(load, rule, rate):
    loaded = load(f"training: {{learning_rate: 1e-3}}\nsearch: {{learning_rate_scaling: {rule}}}")
    assert loaded.settings({"training.batch_size": 128})["training.learning_rate"] == pytest.approx(rate)
    assert loaded.resolved()["training"]["learning_rate"] == 1e-3


@pytest.mark.parametrize("seed", range(40))
def test_any_space_agrees_with_its_grid(seed):
    rng, space = random.Random(seed), {}
    for key in "abcde":
        deciding = [name for name, each in space.items() if isinstance(each, Choice)]
        when = (
            {rng.choice(deciding): rng.sample([0, False, "x"], 2)} if deciding and rng.random() < 0.6 else {}
        )
        space[key] = (
            Choice([0, False, "x"], when) if rng.random() < 0.6 else Range(0.1, 0.75, step=0.3, when=when)
        )
    points = list(grid(space))
    assert len(points) == len({repr(each) for each in points}) == grid_size(space)
    assert all(fits_in(space, each) for each in [*points, *corners(space, 9)])


def test_a_scaled_rate_beside_shrinking_gets_a_warning(load):
    text = "training: {learning_rate: 1e-3}\nsearch: {learning_rate_scaling: sqrt}\nmemory: {on_oom: shrink}"
    [warning] = load(text).warnings
    assert "keeps the rate of the batch that it asked for" in warning

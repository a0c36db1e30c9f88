"""Tests the two ways to tell a search where to begin: `guess` and `search.start_with`."""

import json

import pytest

from orchestrator.config.fingerprint import values_affecting
from trials.spec import Affects

RATE, OPTIM, BETA = "training.learning_rate", "training.optim", "training.adam_beta1"
SPACE = f"""\
parameters:
  {RATE}: {{min: 1e-5, max: 1e-3, log: true}}
  {OPTIM}: [sgd, lamb, adamw_torch]
  {BETA}: {{values: [0.8, 0.9], when: {{{OPTIM}: lamb}}}}
  training.adam_beta2: {{values: [0.9], when: {{{OPTIM}: [lamb, adamw_torch]}}}}
  model.name: [a, b]
  model.config.note: ["$${{a}}", {{b: 1}}]
  model.lora.alpha: {{from: model.lora.rank}}
search:
  start_with:
"""


def starting(*entries):
    return SPACE + "\n".join(f"    - {entry}" for entry in entries)


@pytest.mark.parametrize(
    ("entry", "guess"),
    [
        (f"{RATE}: {{min: 1e-5, max: 1e-2, log: true, guess: '2e-4'}}", 2e-4),
        ("training.warmup_steps: {min: 0, max: 0.1, guess: 0}", 0.0),
        ("training.weight_decay: {min: 0, max: 1, step: 0.1, guess: 0.3}", 0.3),
        ("model.config.a: {min: 1, max: 4, guess: 2.0}", 2),
        ("model.config.a: {values: [1e-4, 1], guess: '0.0001'}", (1e-4,)),
        ("data.max_rows: {values: [8, null], guess: null}", (None,)),
        ("training.bf16: {values: [true, false], guess: no}", (False,)),
        ("training.seed: {values: [1, 2], guess: ${NOT_SET_ANYWHERE:-}}", ()),
    ],
)
def test_a_guess_has_the_type_of_the_space_and_loads_back(load, entry, guess):
    loaded = load(f"parameters:\n  {entry}\nsearch: {{method: gp}}")
    (space,) = loaded.config.parameters.values()
    assert (repr(space.guess), loaded.warnings) == (repr(guess), [])
    assert load(json.dumps(loaded.resolved()).encode()).config.parameters == loaded.config.parameters


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            f"{RATE}: {{min: 1e-5, max: 1e-3, guess: 0.1}}",
            "got 0.1, but it must be a number from 1e-05 to 0.001",
        ),
        (f"{RATE}: {{min: 0, max: 1, step: 0.5, guess: 0.1}}", "from 0.0 to 1.0 in steps of 0.5"),
        (f"{RATE}: {{min: 0, max: 1, guess: low}}", "got 'low', but it must be a number"),
        (f"{RATE}: {{min: 0, max: 1, guess: 0,1}}", "Write 0.1"),
        ("model.config.a: {min: 0, max: 4, guess: 1.5}", "it must be a whole number from 0 to 4"),
        ("model.config.a: {values: [0, 1], guess: true}", "it must be one of the listed values (0, 1)"),
        (
            "training.seed: {values: [0, 1], guess: [1]}",
            "got a list, but it must be one of the listed values",
        ),
    ],
)
def test_bad_guesses(refusal, entry, message):
    line = refusal(f"parameters:\n  {entry}")
    assert line.startswith(f"configs/x.yaml:2: parameters.{entry.split(':')[0]}.guess: ") and message in line


def test_a_guess_is_set_and_removed_by_overrides_and_warned_of_where_it_is_ignored(load):
    text, guess = "parameters: {training.seed: [1, 2]}", "parameters.training.seed.guess"
    (warning,) = load(text, f"{guess}=2").warnings
    assert f"--set {guess}: the method grid ignores a guess" in warning
    assert load(text, f"{guess}=2", f"{guess}=null").resolved() == load(text).resolved()
    assert load(text, f"{guess}=2", "training.seed=7").settings({})["training.seed"] == 7


def test_a_guess_alone_is_no_space(refusal):
    assert "got only guess, but it must also have values" in refusal("", f"parameters.{RATE}.guess=0.1")


def test_patience_is_warned_of_under_pbt(load):
    (warning,) = load(f"parameters: {{{RATE}: [0.1]}}\nscheduler: pbt\nsearch: {{patience: 2}}").warnings
    assert warning.startswith("configs/x.yaml:3: search.patience: pbt starts all its trials before")


def test_entries_are_typed_and_dotted_and_stay_partial(load, monkeypatch):
    monkeypatch.setenv("RATE", "1e-4")
    entries = f"{RATE}: '3e-4'", "training: {learning_rate: ${RATE}, optim: sgd}", "model: b", f"{BETA}: 0.8"
    loaded = load(starting(*entries, "model.config: {note: {b: 1}}", "model.config.note: $${a}"))
    assert loaded.config.search.start_with == [
        *({RATE: 3e-4}, {RATE: 1e-4, OPTIM: "sgd"}, {"model.name": "b"}, {OPTIM: "lamb", BETA: 0.8}),
        *({"model.config.note": {"b": 1}}, {"model.config.note": "${a}"}),
    ]
    assert loaded.warnings == []
    assert load(json.dumps(loaded.resolved()).encode()).config.search == loaded.config.search


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (f"{RATE}: 0.1", f"{RATE}: got 0.1, but it must be a number from 1e-05 to 0.001"),
        (f"{RATE}:", "got no value, but it must be a number"),
        ("training: {optim: adagrad}", "it must be one of the listed values ('sgd', 'lamb', 'adamw_torch')"),
        ("learning_rate: 1e-4", f"not swept. Add it to parameters, or remove it here. Did you mean {RATE}?"),
        ("model.lora.alpha: 8", "this key is linked"),
        ("model.config.note.b: 1", "model.config.note is swept as a whole"),
        (f"{{{RATE}: 1e-4, training: {{learning_rate: 1e-3}}}}", "given twice"),
        (f"{{{OPTIM}: sgd, {BETA}: 0.8}}", f"{BETA}: this key is swept only where {OPTIM} is 'lamb'"),
        ("training.adam_beta2: 0.9", f"only where {OPTIM} is 'lamb' or 'adamw_torch'. Set that too"),
        (f"{RATE}: ${{NOT_SET_ANYWHERE}}", "the environment variable NOT_SET_ANYWHERE is not set"),
        ("3e-4", "got 3e-4, but an entry must map swept keys to values"),
        ("{}", "got an empty mapping"),
    ],
)
def test_a_bad_entry_is_reported_on_its_line(refusal, entry, message):
    (line,) = refusal(starting("model: a", entry)).splitlines()
    assert line.startswith("configs/x.yaml:12: search.start_with") and message in line


def test_one_mapping_is_no_list(refusal):
    assert "it must be a list of mappings" in refusal(f"{SPACE}    {RATE}: 1e-4")


def test_a_key_that_an_override_takes_out_of_the_space_leaves_the_entries(load, refusal):
    text = starting(f"{{{RATE}: 1e-4, {OPTIM}: lamb}}", f"{BETA}: 0.8")
    loaded = load(text, f"{OPTIM}=sgd")
    assert loaded.config.search.start_with == [{RATE: 1e-4}]
    assert sum("the entry goes without it" in each for each in loaded.warnings) == 2
    assert load(text, "search.start_with=null").config.search.start_with == []
    assert "--set search.start_with.model: got 'c'" in refusal(text, "search.start_with=[{model: c}]")


def test_entries_that_will_not_run_are_warned_of(load):
    loaded = load(starting("model: a", "model: b", "model.name: a"), "search.max_trials=1")
    repeat, limit = loaded.warnings
    assert repeat.startswith("configs/x.yaml:13: search.start_with: this repeats an earlier entry")
    assert "the search ends after 1 of these 2 settings" in limit


def test_entries_make_retrain_sweep_again_but_do_not_stop_a_resume(load):
    def hashed(affects, *entries):
        return values_affecting(affects, load(starting(*entries)).resolved(), "text-classification")

    assert hashed(Affects.RESULTS, "model: a") == hashed(Affects.RESULTS)
    assert hashed(Affects.RETRAINING, "model: a") != hashed(Affects.RETRAINING, "model: b")
    assert "search.start_with" not in hashed(Affects.RETRAINING)


def test_a_password_in_an_entry_is_not_stored(load):
    uri = "'db://me:hunter22@localhost/a'"
    loaded = load(
        f"parameters: {{model.config.a: [{uri}]}}\nsearch: {{start_with: [{{model.config.a: {uri}}}]}}"
    )
    assert "hunter22" not in json.dumps(loaded.resolved())

import enum
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import ConfigError, run_sweep
from orchestrator.api.arguments import read_arguments
from orchestrator.config.loader import load_config
from trials.errors import InputError

BASE = {"task": "script:build", "parameters": {}}
TEXTS = st.text(
    st.characters(codec="utf-8", exclude_characters="\0\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5\ufdd6")
)
TRICKY = st.sampled_from(["007", "1e-5", "null", "yes", "0,5", "${HOME}", "$${A}", "${", "a: 1,05}", "", " "])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXTS
    | TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "1", "<<"]), inner),
)


def loaded(config, overrides=None):
    arguments = read_arguments(config, overrides)
    return load_config(arguments.source, arguments.overrides)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_a_value_arrives_as_it_was_given(value):
    found = loaded(BASE | {"model": {"a": value}}, {"model.b": value}).settings({})["model"]
    assert repr(found) == repr({"a": value, "b": value})


def test_pythons_own_types_become_plain_ones():
    kind = enum.Enum("Kind", {"ONE": "one"})
    values = [Path("a/b"), (1, 2), range(2), np.int64(3), np.float32(0.1), np.bool_(True), np.arange(2.0)]
    found = loaded(BASE | {"model": {"values": [*values, kind.ONE, {0: "no"}]}}).settings({})["model.values"]
    assert repr(found) == repr(["a/b", [1, 2], [0, 1], 3, 0.1, True, [0.0, 1.0], "one", {"0": "no"}])


def test_a_dicts_paths_start_at_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").touch()
    found = loaded(BASE | {"data": {"files": {"train": Path("rows.csv")}}})
    assert found.settings({})["data.files.train"] == str(tmp_path / "rows.csv")
    assert (found.config.name, found.config.output_dir) == ("build", tmp_path / "sweeps")


@pytest.mark.parametrize(
    ("task", "name"), [(Path("a/train.py"), "train"), ("seq2seq", "seq2seq"), (lambda _: {}, "build")]
)
def test_a_dict_is_named_after_its_task(task, name):
    arguments = read_arguments({"task": task}, None)
    assert load_config(arguments.source, locations_only=True).config.name == name


def test_errors_name_the_key_and_where_it_was_given(tmp_path):
    with pytest.raises(InputError) as raised:
        loaded(BASE | {"search": {"seed": -1}}, {"keep_models": 0})
    assert str(raised.value).splitlines() == [
        "<dict>: overrides: keep_models: got 0, but it must be at least 1",
        "<dict>: search.seed: got -1, but it must be at least 0",
    ]
    (tmp_path / "x.yaml").write_text("task: script:build\nparameters: {}\nkeep_models: 0\n")
    with pytest.raises(InputError, match=r"x.yaml: overrides: search.seed: .*\n.*x.yaml:3: keep_models"):
        loaded(tmp_path / "x.yaml", {"search.seed": -1})


def endless():
    inner = {}
    inner["again"] = inner
    return inner


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([5], "config: got int, but it must be a path or a dict"),
        ([BASE, ["a=1"]], "overrides: it must be a dict of dotted keys"),
        ([BASE, {"a=1": 2}], "overrides: it must be a dict of dotted keys"),
        ([BASE, {"model.a": float("nan")}], "overrides: model.a: got nan, but a number must be finite"),
        ([{"parameters": {"a": {1, 2}}}], "<dict>: parameters.a: got set, .* Give a list"),
        ([{"data": {"loader": len}}], "data.loader: .* write 'module:name'"),
        ([{"data": np.eye(2)}], "data: got ndarray, .* Save data to a file"),
        ([{"model": {(1, 2): 3}}], r"model: the key \(1, 2\) must be text"),
        ([{"model": endless()}], "the nesting is deeper"),
        ([{"model": range(10**12)}], "model: the config is over the limit"),
    ],
)
def test_what_a_config_cannot_hold_is_refused(arguments, problem):
    with pytest.raises(ConfigError, match=problem):
        run_sweep(*arguments)

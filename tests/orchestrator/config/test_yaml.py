import codecs
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.config.loader import load_config
from trials.errors import InputError

CLEAN = "task: text-classification\nname: café €\nmodel: a\ndata:\n  files: train.csv\nparameters: {}\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        f"%YAML 1.2\n---\n{CLEAN}---\n".encode(),
        CLEAN.replace(": ", ":\u00a0").replace("  ", "\u00a0\u00a0").encode(),
        CLEAN.replace("\n", "\t\n").encode(),
    ],
    ids=range(11),
)
def test_saved_forms_give_the_clean_result(load, content):
    assert load(content).resolved() == load(CLEAN.encode()).resolved()


def test_only_a_guessed_encoding_gets_a_warning(load):
    assert load(CLEAN.encode()).warnings == load(CLEAN.encode("utf-16-le")).warnings == []
    [warning] = load(CLEAN.encode("cp1252")).warnings
    assert warning.startswith("configs/x.yaml: the file is not UTF-8, and was read as Windows-1252")
    assert "gives 'café' on line 2" in warning


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("stray", [b"\xe9", b"\x81", b"\x93quoted\x94 \x96 and \xa7\xa7"])
def test_a_stray_byte_in_a_comment_is_named_and_garbles_nothing(refusal, encoding, stray):
    assert refusal(CLEAN.encode(encoding) + b"# " + stray + b" \n").startswith(
        f"configs/x.yaml:7: the byte 0x{stray[0]:02X} on this line is not valid utf-8"
    )


def test_a_config_without_training_arguments_imports_no_heavy_library(load):
    script = (
        "import pathlib, sys\n"
        "from orchestrator.config.loader import load_config\n"
        "load_config(pathlib.Path(sys.argv[1]))\n"
        "print({'torch', 'datasets', 'pandas', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, load().path]) == b"set()\n"


@pytest.mark.parametrize("text", ["no", "007", "2024", "2024-01-01", "1e3", "true", "1.10"])
def test_text_fields_keep_what_was_written(load, text):
    config = load(f"name: {text}\ndata: {{hub: a, columns: {{label: {text}}}}}").config
    assert config.name == config.data.columns["label"] == text


def test_free_form_values_follow_yaml_1_2(load):
    config = load(
        "model: {name: a, config: {a: no, b: true, c: 1e-5, d: '1', e: ~, f: !!str 2, 0: 0x10}}"
    ).config
    assert config.model.config == {"a": "no", "b": True, "c": 1e-5, "d": "1", "e": None, "f": "2", "0": 16}


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${NUMBER}", 3),
        ("'${NUMBER}'", "3"),
        ("1e-${NUMBER}", 0.001),
        ("${EMPTY:-0.5}", 0.5),
        ("a${EMPTY}b", "ab"),
        ("${NOT_SET_ANYWHERE:-a, b: [c]}", "a, b: [c]"),
        ("${STRUCTURE}", "{a: 1} # ${NUMBER}"),
        ("$${NUMBER}", "${NUMBER}"),
        ("$NUMBER", "$NUMBER"),
    ],
)
def test_variables(load, monkeypatch, written, value):
    for name, text in {"NUMBER": "3", "EMPTY": "", "STRUCTURE": "{a: 1} # ${NUMBER}"}.items():
        monkeypatch.setenv(name, text)
    for text in (
        f"model: {{name: a, config: {{x: {written}}}}}",
        f"model:\n name: a\n config:\n  x: {written}",
    ):
        assert load(text).config.model.config == {"x": value}


def test_an_unset_variable_is_reported_once(refusal):
    assert refusal("# ${IN_A_COMMENT}\ndata: {files: ${NOT_SET}/train.csv}") == (
        "configs/x.yaml:2: data.files: the environment variable NOT_SET is not set. "
        "Set it, or give a default: ${NOT_SET:-VALUE}"
    )


def test_core_tags_are_allowed(load):
    config = load("model: !!map {name: a, config: {x: !!seq [!!int '3', ! 4]}}").config
    assert config.model.config == {"x": [3, "4"]}


def test_anchors_and_merge_keys(load):
    config = load(
        "model:\n name: &n a\n config: {p: &p {x: 1, y: 2}, q: {y: 3, <<: [*p, {x: 9, z: *n}]}}"
    ).config
    assert config.model.config["q"] == {"x": 1, "y": 3, "z": "a"}


ALIAS_BOMB = "k0: &k0 [x, x]" + "".join(f"\nk{n + 1}: &k{n + 1} [*k{n}, *k{n}, *k{n}]" for n in range(25))
BAD_FILES = {
    ":3: the key 'name' is set twice, first on line 1": b"name: a\ntask: b\nname: c",
    ":2: found a tab, where YAML allows only spaces": b"data:\n\thub: a",
    ":3: a second YAML document starts here": b"name: a\n---\nname: b",
    ":4: a second YAML document starts here": b"data:\n  hub: a\n---\n  seed: 1\nname: b",
    ":1: found a Markdown code fence": b"```yaml\nname: a\n```",
    ":1: found a no-break or other special space": "a: {b:\u00a0[1]}".encode(),
    ":1: a key is longer than the limit of 200 characters": b"a." * 101 + b": 1",
    ": the file is empty": b"# nothing\n",
    ": the file holds a list, but a config is a mapping": b"- a",
    ": this is not a text file": b"PK\x03\x04\x00\x00\x81",
    ":2: found the control character U+0000": CLEAN.replace("€", "# \0").encode(),
    ":1: the alias *.csv needs an anchor &.csv that ends before it. If it is a glob": b"files: *.csv",
    ":2: found the control character U+001B": b"a: 1\nb: \x1b",
    ":1: the tag '!!python/name:os.getcwd' is not supported": b"name: !!python/name:os.getcwd",
    ":2: not valid YAML: expected ',' or ']'": b"a: [1\nb: 2",
    ": not valid YAML: check any %YAML directive": b'a: "\\UFFFFFFFF"',
    ":1: a key must be text, not a mapping": b"name: {{ name }}",
    ":1: << merges mappings, but got 1": b"<<: 1",
    ":1: the alias *a needs an anchor &a that ends before it": b"a: &a [*a]",
    ":1: the nesting is deeper": b"a: &a " + b"[" * 20 + b"]" * 20 + b"\nb: " + b"[" * 20 + b"*a" + b"]" * 20,
    ": with aliases expanded, the config is over the limit of 20,000": b"[" + b"1, " * 300_000 + b"]",
    ": the file is over 1 MB": b"#" * 1_000_001,
    ":1: the nesting is deeper than the limit of 32 levels": b"a: " + b"[" * 100,
    ": with aliases expanded, the config is over the limit of 20,000 keys": ALIAS_BOMB.encode(),
    ": with aliases expanded, the config is over the limit of 1 MB": b"[&a "
    + b"x" * 9000
    + b", *a" * 200
    + b"]",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_files_that_cannot_be_read(refusal, message):
    assert refusal(BAD_FILES[message]).startswith(f"configs/x.yaml{message}")


@pytest.mark.parametrize(
    ("path", "message"), [("configs", "this is a folder"), ("gone.yaml", "no such file")]
)
def test_paths_that_are_no_file(path, message):
    with pytest.raises(InputError, match=f"^{path}: {message}"):
        load_config(Path(path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: \u201ca\u201d", "in curly quotes"),
        ("name: ${A:-${B:-c}}", "write a variable as ${NAME} or ${NAME:-default}"),
        ("training:\n  weight_decay: 0,01", "got '0,01', but a number cannot hold a comma. Write 0.01"),
        ("model: {name: a, config: {dropout: 0,1}}", "Write 0.1. Quote it if it is text"),
    ],
)
def test_values_that_would_be_misread(refusal, text, message):
    assert message in refusal(text)

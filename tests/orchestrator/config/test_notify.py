"""`notify` takes one URL or a list, and no error quotes one."""

import json
import sys

import jsonschema
import pytest
from ruamel.yaml import YAML

from orchestrator.config.json_schema import json_schema
from orchestrator.config.loader import load_config
from trials.errors import InputError

URL = "json://127.0.0.1:9/t0kenOfTheWebhook"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("URL", URL)

    def load(text):
        (tmp_path / "x.yaml").write_text(f"task: script:build\nparameters: {{}}\nnotify: {text}\n")
        return load_config(tmp_path / "x.yaml")

    return load


@pytest.mark.parametrize("text", [URL, "${URL}", '["${URL}"]', '\n- ${UNSET:-}\n- "${UNSET:-}"\n-\n- ${URL}'])
def test_one_url_or_a_list_is_taken_and_never_stored(load, text):
    loaded = load(text)
    assert loaded.config.notify == [URL]
    assert "t0ken" not in json.dumps(loaded.resolved())
    jsonschema.validate(YAML().load(loaded.path)["notify"], json_schema()["properties"]["notify"])


@pytest.mark.parametrize("text", ["", "[]", "${UNSET:-}", '"${UNSET:-}"', '["${UNSET:-}"]'])
def test_an_empty_entry_is_none_and_needs_no_apprise(load, monkeypatch, text):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert load(text).config.notify == []


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("t0ken", "x.yaml:3: notify: Apprise cannot use this URL"),
        ("\n- ${URL}\n- slak://t0ken/b/c", "x.yaml:5: notify: Apprise cannot use this URL"),
        ("tgram://t0ken", "x.yaml:3: notify: Apprise cannot use this URL"),
        ("{slack: t0ken}", "x.yaml:3: notify: give one URL or a list of URLs"),
        ("${UNSET}", "x.yaml:3: notify: the environment variable UNSET is not set"),
        (f"{URL}{'x' * 2000}", "x.yaml:3: notify: a URL can have at most 2,000 characters"),
        (json.dumps([URL] * 21), "x.yaml:3: notify: got 21 URLs, but the most is 20"),
    ],
    ids=range(7),
)
def test_a_bad_entry_is_named_by_its_line_alone(load, caplog, text, problem):
    with pytest.raises(InputError, match=problem) as raised:
        load(text)
    assert "\n" not in str(raised.value) and "***" not in str(raised.value)
    assert "t0ken" not in f"{raised.value} {caplog.text}"

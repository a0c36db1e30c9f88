"""Plays sweeps with secrets in their configs, and searches all that they store and show."""

import json
import random

import pytest

from orchestrator.config.loader import load_config
from orchestrator.config.secrets import with_masks_of
from orchestrator.ledger.event_log import config_as_stored, read_events, read_state
from orchestrator.ledger.events import SweepStarted, to_line
from orchestrator.ledger.summary import write_summary
from orchestrator.report.command_lines import command_line
from orchestrator.report.page.document import report_html
from orchestrator.report.page.next_config import next_config
from orchestrator.sweep.resume import differences
from orchestrator.tracking.run_updates import RunUpdateBuilder
from tests.orchestrator.support import Play, configured, training
from tests.trials.masking.support import Planter
from trials.errors import InputError
from trials.records import Caveat, Ended, Notice


def sent_to_mlflow(folder):
    updates = RunUpdateBuilder()
    for event, _ in read_events(folder.ledger):
        updates.take(event)
    return repr(updates.pending)


def failing(message):
    def records_of(trial):
        if trial.id == "002":
            return [Ended("failed", message, advice=message)]
        return [Notice(message), Caveat(message), *training([0.5])]

    return records_of


@pytest.mark.parametrize("seed", range(25))
def test_no_planted_secret_is_stored_or_shown(tmp_path, monkeypatch, seed):
    planter = Planter(random.Random(seed))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", planter.plain())
    path = configured(
        tmp_path,
        {"x": [1, 2], "source": [f"db://ada:{planter.plain()}@one", f"db://ada:{planter.plain()}@two"]},
        model=planter.settings(8) | {"note": "with ${AWS_SECRET_ACCESS_KEY}"},
        notify=[f"slack://T01/B02/{planter.plain()}/#runs"],
        search={"method": "grid"},
    ).path
    name, value = planter.named()
    overrides = [f"model.{name}={json.dumps(value)}", f"mlflow.tracking_uri=http://a:{planter.plain()}@host"]
    loaded = load_config(path, overrides)
    play = Play(loaded).run(failing(f"ValueError: {planter.quoted()} in {dict(loaded.settings({}))}"))
    write_summary(play.state, play.folder)

    assert "***" in play.state.trials["002"].reason and play.state.winner()
    assert not planter.leaks(loaded.config.output_dir)
    shown = [sent_to_mlflow(play.folder), next_config(play.state).yaml, command_line("ui", path, overrides)]
    shown += [repr(loaded.settings({})), report_html(play.state, play.folder) if seed < 3 else ""]
    assert not planter.found_in(" ".join(shown))


@pytest.mark.parametrize(
    "config",
    [
        {"training": {"batch_size": "${DB_PASSWORD}"}},
        {"training": {"batch_size": "x" * 55 + "${DB_PASSWORD}"}},
        {"model": {"api_key": "letmein99"}, "search": {"method": "letmein99"}},
        {"notify": "json://host/letmein99", "search": {"method": "json://host/letmein99"}},
        {"model": {"api_key": "letmein99"}, "parameters": {"a": ["letmein99", "letmein99"]}},
    ],
)
def test_a_configs_error_quotes_no_secret(tmp_path, monkeypatch, config):
    monkeypatch.setenv("DB_PASSWORD", "letmein99" if "training" in config else "other")
    with pytest.raises(InputError, match=r"\*\*\*") as raised:
        configured(tmp_path, **{"parameters": {}} | config)
    assert "letm" not in str(raised.value)


@pytest.mark.parametrize("mark", "!*&")
def test_a_password_that_starts_with_one_of_yamls_marks_is_not_quoted_or_lost(tmp_path, mark):
    (path := tmp_path / "x.yaml").write_text(f"model:\n  password: {mark}letmein99\n")
    with pytest.raises(InputError) as raised:
        load_config(path)
    assert str(raised.value) == f"{path}:2: the value of password starts with {mark}. Quote it"


def test_a_swept_secret_reaches_its_trial_also_after_it_has_changed(tmp_path):
    def with_password(password):
        uris = [f"db://ada:{password}@one", f"db://ada:{password}@two"]
        parameters = {"source": uris, "x": {"values": [1], "when": {"source": uris[1:]}}}
        return configured(tmp_path, parameters, search={"start_with": [{"source": uris[1], "x": 1}]})

    play = Play(with_password("letmein99")).run(lambda trial: training([0.5]), max_records=2)
    loaded = with_password("rotated77")
    assert not differences(play.state, loaded.resolved(), {})
    trials = play.resumed(loaded).run(lambda trial: training([0.5])).state.trials.values()
    assert [each.params for each in trials] == [
        {"source": "db://ada:***@two", "x": 1},
        {"source": "db://ada:***@one"},
    ]
    given = [loaded.settings(each.params)["source"] for each in trials]
    assert given == ["db://ada:rotated77@two", "db://ada:rotated77@one"]


@pytest.mark.parametrize(
    ("key", "form"),
    [
        ("api_key", lambda secret: secret),
        ("COMET_KEY", lambda secret: f"9f8a7b6c{secret}"),
        ("db", lambda secret: f"db://ada:{secret}@host"),
        ("login", lambda secret: {"user": "ada", "password": secret}),
    ],
)
def test_swept_values_that_differ_only_in_a_secret_are_told_apart(tmp_path, key, form):
    one, two, three = map(form, ("letmein11", "letmein22", "letmein33"))

    def with_values(*values, **search):
        parameters = {key: {"values": values}, "x": {"values": [1], "when": {key: [two]}}}
        return configured(tmp_path, parameters, search={"method": "random", "max_trials": 2, **search})

    def given(loaded, each):
        return loaded.settings(each)[key], each.get("x")

    loaded = with_values(one, two)
    play = Play(loaded).run(lambda trial: training([0.9 if "x" in trial.params else 0.1]))
    ranked = [given(loaded, each.params) for each in read_state(play.folder.ledger).ranking()]
    assert ranked == [(two, 1), (one, None)]
    shown = [play.folder.ledger.read_text(), sent_to_mlflow(play.folder), next_config(play.state).yaml]
    assert "letmein" not in str(shown)
    assert not differences(play.state, with_values(one, two).resolved(), {})
    for changed in (with_values(two, one), with_values(three, two)):
        assert f"parameters.{key}.values: was" in differences(play.state, changed.resolved(), {})[0]
    warm = with_values(two, three, warm_start=2)
    assert [given(warm, each) for each in Play(warm).state.first_settings] == [(two, 1)]
    with pytest.raises(InputError, match="List it as it was"):
        warm.settings(play.state.ranking()[1].params)


def test_a_swept_setting_that_is_only_named_like_a_secret_stays_readable(tmp_path):
    pooling = configured(tmp_path, {"model.token": ["first", "last"]})
    assert pooling.resolved()["parameters"]["model.token"]["values"] == ["first", "last"]


@pytest.mark.parametrize("form", ["{}", "db://ada:{}@host"])
def test_the_first_releases_sweep_of_secrets_resumes(tmp_path, form):
    values = [form.format(each) for each in ("letmein11", "letmein22")]
    key = "api_key" if form == "{}" else "db"
    loaded = configured(tmp_path, {key: values}, search={"method": "grid"})
    play = Play(loaded).run(lambda trial: training([0.5]), max_records=5)
    play.ledger.close()
    # That release had each trial's params in clear, and in the config it masked only a URI.
    start, rest = play.folder.ledger.read_text().split("\n", 1)
    for shown, value in zip(loaded.config.parameters[key].values, values, strict=True):
        start = start.replace(shown, value if key == "api_key" else form.format("***"))
        rest = rest.replace(shown, value)
    play.folder.ledger.write_text(f"{start}\n{rest}")

    state, stored = read_state(play.folder.ledger), config_as_stored(play.folder.ledger)
    assert "letmein" not in str(state) and not differences(state, loaded.resolved(), {})
    assert with_masks_of(stored, loaded.resolved()) == stored
    trials = Play(loaded, play.folder).run(lambda trial: training([0.5])).state.trials.values()
    assert [loaded.settings(each.params)[key] for each in trials] == values


def test_a_variable_that_holds_an_ordinary_name_changes_no_record(tmp_path, monkeypatch):
    (folder := tmp_path / "jsmith42" / "my-project").mkdir(parents=True)
    model = {"base": str(folder / "base"), "rows": "org/not-needed", "goal": "accuracy"}
    before = configured(folder, {"label": ["not-needed", "other"]}, model=model).resolved()
    variables = {"K8S_SECRET": "my-project", "REMOTE": "https://jsmith42@bitbucket.org/x"}
    variables |= {"OPENAI_API_KEY": "not-needed", "DB_PASSWORD": "accuracy", "PGPASSWORD": "correct-horse"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    loaded = load_config(folder / "x.yaml")
    assert loaded.resolved() == before
    assert loaded.redact(f"accuracy in {folder}, password accuracy") == f"accuracy in {folder}, password ***"
    used = configured(folder, {}, model={"login": "ada ${PGPASSWORD}"})
    assert used.resolved()["model"]["login"] == "ada ***"


def test_a_setting_that_is_masked_like_a_secret_is_warned_of_and_hides_no_other(tmp_path):
    model = {"eot_token": "end_of_turn", "template": "<end_of_turn>", "api_key": "not-needed"}
    loaded = configured(tmp_path, {"model.token": ["first", "last"]}, model=model)
    assert loaded.resolved()["model"] == {"eot_token": "***", "template": "<end_of_turn>", "api_key": "***"}
    (warning,) = loaded.warnings
    assert "model.eot_token: it is masked like a secret, so --resume and retrain do not notice" in warning


def test_a_stored_config_that_is_run_with_its_masks_is_warned_of(tmp_path):
    model = {"api_key": "***", "db": "db://ada:***@host", "separator": "***", "mask_token": "***"}
    warnings = configured(tmp_path, {}, model=model).warnings
    assert [each.split(": ")[1] for each in warnings if "Put the secret back" in each] == [
        "model.api_key",
        "model.db",
    ]


def test_a_short_password_changes_no_number(tmp_path):
    loaded = configured(tmp_path, {"x": [1234]}, model={"password": 1234, "width": 1234})
    play = Play(loaded).run(lambda trial: training([0.1234], batch_size=1234))
    state = read_state(play.folder.ledger)
    (trial,) = state.trials.values()
    assert (trial.params, trial.score, trial.batch_size) == ({"x": 1234}, 0.1234, 1234)
    assert (state.config["model"]["password"], state.config["model"]["width"]) == ("***", 1234)


def test_a_sweep_that_was_stored_with_its_secrets_is_shown_masked_and_resumes(tmp_path, monkeypatch):
    def with_secret(secret):
        model = {
            "github_token": secret,
            "data": f"https://host/x?sig={secret}",
            "apikey": f"${{KEY:-{secret}}}",
        }
        return configured(tmp_path, {"x": [1, 2, 3], "db": [f"db://ada:{secret}@host"]}, model=model)

    monkeypatch.delenv("KEY", raising=False)
    play = Play(with_secret("letmein99")).run(failing("refused letmein99"), max_records=10)
    play.ledger.close()
    stored = play.folder.ledger.read_text().replace("***", "letmein99")
    written = json.dumps({"model.apikey": ["letmein99", "${KEY:-letmein99}"]})[1:-1]
    play.folder.ledger.write_text(stored.replace('"written": {', f'"written": {{{written}, '))

    loaded = with_secret("rotated77")
    state = read_state(play.folder.ledger)
    assert state.trials["002"].reason.startswith("refused ***")
    assert "letmein99" not in f"{state} {sent_to_mlflow(play.folder)} {report_html(state, play.folder)}"
    assert not differences(state, loaded.resolved(), {})
    resumed = Play(loaded, play.folder).run(failing(""))
    assert sorted(each.params["x"] for each in resumed.state.trials.values()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("stored", "today", "is_same"),
    [
        ({"github_token": "letmein99"}, {"github_token": "rotated77"}, True),
        ({"args": ["--pwd", 1234, "--n", 1]}, {"args": ["--pwd", 4321, "--n", 1]}, True),
        ({"url": "https://host:***@me/a"}, {"url": "https://host:8443/@me/a"}, True),
        ({"url": "https://host/?max_token=***&a=1"}, {"url": "https://host/?max_token=5&a=1"}, True),
        ({"token": "***"}, {"token": "[CLS]"}, True),
        ({"url": "https://host:***@me/a"}, {"url": "https://host:8443/@me/b"}, False),
        ({"url": "https://host/?sig=***"}, {"url": "https://host/?sig=abc&version=2"}, False),
        ({"args": ["--pwd", 1234, "--n", 1]}, {"args": ["--pwd", 1234, "--n", 2]}, False),
        ({"token": "***"}, {"token": None}, False),
        ({"pooling_token": "***"}, {"pooling_token": "first"}, False),
        ({"rows": "org/***"}, {"rows": "org/other"}, False),
    ],
)
def test_a_config_that_was_masked_otherwise_is_the_same_config(tmp_path, stored, today, is_same):
    config = configured(tmp_path, {}, model=today).resolved()
    (path := tmp_path / "ledger").write_text(
        to_line(SweepStarted(config | {"model": stored}, {}, [], None), format=1)
    )
    before = config_as_stored(path)
    assert (with_masks_of(before, config) == before) is is_same
    assert (not differences(read_state(path), config, {})) is is_same

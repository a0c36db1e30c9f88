import random

import pytest

from tests.trials.masking.support import Planter
from trials.masking.known import Secrets
from trials.masking.settings import environment_secrets, find_secrets, masked

KEY = "9f8a7b6c5d4e3f2a1b0c9d8e7f6a5b4c3d2e1f0a"
NONE = Secrets()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[(key, "abc") for key in ("aws_secret_access_key", "secret_key", "github_token", "apikey", "token")],
        ("headers.Authorization", "Bearer abc"),
        ("api.key", "abc"),
        ("PGPASSWORD", "abc"),
        ("password", 1234),
        ("password_2", 12.5),
        *[(key, "abc") for key in ("db_pass", "db_pw", "hf_key", "jwt", "secret_id")],
        *[(key, "letmein") for key in ("password_old", "DB_PASSWORD_RO")],
        *[(key, KEY) for key in ("tokens.hf", "token.value", "keys.openai")],
        ("auth", "ada:letmein"),
        ("secrets.openai", "letmein99"),
        ("COMET_KEY", KEY),
        ("admin_token", KEY),
        ("api_key_for_search", KEY),
        ("anything", f"hf_{KEY}"),
    ],
)
def test_a_secret_is_known_by_its_key(key, value):
    assert masked(value, NONE, key) == "***"


def test_harmless_values_stay_readable():
    tree = {
        **{"max_new_tokens": 128, "eos_token": "</s>", "pad_token": "pad", "PAD_TOKEN": "pad"},
        **{"text_key": "sentence1", "tokenizer": "org/bert-base", "use_auth_token": True, "token": "[CLS]"},
        **{"eos_token_id": 128001, "query_token": "query: ", "stop_token": "###END###", "api_token": "<api>"},
        **{"password": None, "secret": "", "secret_name": "hub-login", "token_file": "/run/token"},
        **{"forward_pass": "fused", "num_passes": 2, "bypass": "all", "author": "ada99", "auth": "kerberos"},
        **{"cache_key": KEY, "revision": KEY, "s3_key": f"rows/{KEY}.csv", "key": "SequenceClassifierOutput"},
        **{"num_secrets": 5, "session_tokens": 2048},
        "label2id": {"PASSWORD": 3, "API_KEY": 4},
        "args": ["--pad_token", "pad", "--max_new_tokens=5", "--use_auth_token", "--rows", 3],
        "uris": [
            "https://social.example/@me/posts",
            "https://social.example:8443/@me/",
            "http://[::1]:80/@me/",
            "ssh://git@github.com/org/repo",
            "hf://datasets/org/rows@main/a.csv",
            "abfss://rows2024a1b2c3@account.dfs.core.windows.net/a",
            "https://example.com/rows?max_tokens=5&key=name&mail=ada@example.com",
        ],
        "base": "org/sk-bert-base-uncased-finetuned-slovak-news-v2",
        "repo_url": "git@github.com:org/repo@v1",
    }
    assert masked(tree, NONE) == tree
    assert not find_secrets(tree).texts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://TOKEN@host/x", "https://***@host/x"),
        ("redis://letmein@host:6379", "redis://***@host:6379"),
        ("https://TOKEN:@host/x", "https://***:@host/x"),
        (f"https://{KEY}:x-oauth-basic@host", "https://***:***@host"),
        ("https://ada:pw@host/@me/", "https://ada:***@host/@me/"),
        ("db://ada:p@ss/w#rd@host/x", "db://ada:***@host/x"),
        ("db://ada:pw@db:1/x?mail=a@b.c", "db://ada:***@db:1/x?mail=a@b.c"),
        ("a://ada:one@x,b://bob:two@y", "a://ada:***@x,b://bob:***@y"),
        ("https://host/x?sv=1&sig=a%2Bb&sp=r", "https://host/x?sv=1&sig=***&sp=r"),
        ("https://host/x?api_key=abc#top", "https://host/x?api_key=***"),
        ("https://host/x?token=abc&page=2", "https://host/x?token=***&page=2"),
        ("host=db password='a b\\' c' user=ada", "host=db password='***' user=ada"),
        ("host = db password = a&b user = ada", "host = db password = *** user = ada"),
        ("UID=ada;PWD={a;b}}c};Encrypt=yes", "UID=ada;PWD={***};Encrypt=yes"),
        ("Server=db;Password=a b;User Id=ada", "Server=db;Password=***;User Id=ada"),
        ("x:///?c=UID%3Dada%3BPWD%3Da%21b%3BA%3D1", "x:///?c=UID%3Dada%3BPWD%3D***%3BA%3D1"),
        ("Server = db; Password = abc; User = ada", "Server = db; Password = ***; User = ada"),
        ("ada:a:b@tcp(db:3306)/runs", "ada:***@tcp(db:3306)/runs"),
        ("jdbc:oracle:thin:ada/abc@db:1521/x", "jdbc:oracle:thin:ada/***@db:1521/x"),
        ("https://hooks.slack.com/services/T01/B02/abc", "https://hooks.slack.com/services/T01/B02/***"),
        (f"refused Bearer {KEY}", "refused Bearer ***"),
        ("Bearer tokens are refused", None),
        ("Namespace(password=1234, rows=3)", "Namespace(password=***, rows=3)"),
        ("{'api_key': 'abc', 'pad_token': 'abc'}", "{'api_key': '***', 'pad_token': 'abc'}"),
        ("Authorization: Bearer abc", "Authorization: Bearer ***"),
        ("train.py --hub-token letmein99 --rows 3", "train.py --hub-token *** --rows 3"),
        ("x.yaml:3: model.token: no such setting", None),
        ("usage: train.py [--hub_token HUB_TOKEN]", None),
        ("    load(name, token=token, api_key=None)", None),
        ('    password = settings["password"]', None),
        ("PWD=/home/ada", None),
    ],
)
def test_a_secret_is_known_by_its_place(text, expected):
    assert NONE.mask(text) == (expected or text)
    assert NONE.mask(expected or text) == (expected or text)


def test_an_oracle_login_is_known_under_a_dsns_key():
    assert masked({"dsn": "ada/abc@db:1521/x"}, NONE) == {"dsn": "ada/***@db:1521/x"}
    assert masked("org/repo@v1", NONE, "repo_url") == "org/repo@v1"


def test_of_a_notifiers_url_only_the_scheme_stays():
    tree = {"notify": [f"slack://T01/B02/{KEY}/#runs", "json://127.0.0.1:80/a", "no-scheme"]}
    assert masked(tree, NONE) == {"notify": ["slack://***", "json://***", "***"]}
    assert find_secrets(tree).mask(f"127.0.0.1 refused {KEY}") == "127.0.0.1 refused ***"


def test_a_short_secret_is_masked_only_after_its_name():
    tree = {"password": 1234, "rows": 1234, "note": "1234"}
    secrets = find_secrets(tree)
    assert masked(tree, secrets) == tree | {"password": "***"}
    assert secrets.mask("step 1234: --password 1234") == "step 1234: --password ***"


def test_a_plain_word_or_number_is_masked_only_where_it_stands_alone_in_a_message():
    tree = {"password": 123456, "api_key": "letmein", "rows": 1234567, "uri": "postgres://ada:postgres@db"}
    secrets = find_secrets(tree)
    text = "0.123456 123456.5 1234567 letmeinside postgres: "
    assert secrets.mask(f"{text}123456, letmein.") == f"{text}***, ***."
    assert masked({"steps": 123456, "word": "letmein"}, secrets) == {"steps": 123456, "word": "letmein"}


def test_the_environments_secrets_are_known():
    names = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "MLFLOW_TRACKING_PASSWORD", "RAY_AUTH_TOKEN")
    environment = {name: f"value-{number}" for number, name in enumerate(names)}
    environment |= {"HTTPS_PROXY": "http://ada:value-4@proxy", "SSH_KEY": "first-line\nsecond-line"}
    harmless = {"PWD": "/home/ada", "RAY_AUTH_MODE": "token", "GOOGLE_APPLICATION_CREDENTIALS": "/key.json"}
    secrets = environment_secrets(environment | harmless)
    assert secrets.mask("value-0 value-1 value-2 value-3 value-4 second-line") == " ".join(["***"] * 6)
    assert secrets.mask(text := " ".join(harmless.values())) == text


def test_generated_secrets_are_masked_in_settings_and_in_any_quoting():
    for seed in range(300):
        planter = Planter(random.Random(seed))
        tree = planter.settings(6)
        secrets = find_secrets(tree)
        shown = masked(tree, secrets)
        assert not planter.found_in(repr(masked(tree, NONE))), (seed, tree)
        assert not planter.found_in(secrets.mask(f"{planter.quoted()} {tree}")), (seed, tree)
        assert masked(shown, secrets) == shown and not find_secrets(shown).texts, (seed, tree)


@pytest.mark.parametrize(
    "unit",
    [
        "a",
        "a:",
        "@",
        "://",
        "a://b:@",
        "key=",
        "key='",
        "key={",
        ";key=a ",
        "%3A%2F%2F",
        "--key ",
        "sk-",
        "a.",
    ],
)
def test_a_long_word_is_masked_like_any_other(unit):
    """A pattern that took quadratic time would need minutes for these."""
    word = unit * (60_000 // len(unit))
    secrets = Secrets(["1234", "letmein", "letmein99"])
    assert secrets.mask(f"x://{word}\nletmein99").endswith("\n***")
    assert masked({word: "db://ada:pw@host", "uri": word}, secrets)[word] == "db://ada:***@host"

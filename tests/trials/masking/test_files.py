import json
from argparse import Namespace

import torch

from trials.masking import known
from trials.masking.files import mask_files
from trials.masking.settings import find_secrets


def test_a_models_files_lose_their_secrets_and_still_load(tmp_path, monkeypatch):
    settings = {"api_key": "letmein99", "password": 12345678, "token": "first"}
    monkeypatch.setattr(known, "_current", find_secrets(settings))
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(settings | {"size": 12345678, "note": "a letmein99"}))
    (folder / "README.md").write_text("Trained with letmein99 for 12345678 steps.")
    torch.save(Namespace(hub_token="letmein99", rate=0.1), folder / "training_args.bin")
    untouched = {"vocab.txt": b"letmein99\n", "model.bin": b"\0letmein99", "state.json": b'{"a":"first"}'}
    for name, content in untouched.items():
        (folder / name).write_bytes(content)
    (users := tmp_path / "users.txt").write_text("letmein99")
    (folder / "link.txt").symlink_to(users)
    (folder / "hard.txt").hardlink_to(users)

    mask_files(folder)
    config = {"api_key": "***", "password": "***", "token": "first", "size": 12345678, "note": "a ***"}
    assert json.loads((folder / "config.json").read_text()) == config
    assert (folder / "README.md").read_text() == "Trained with *** for 12345678 steps."
    arguments = torch.load(folder / "training_args.bin", weights_only=False)
    assert arguments == Namespace(hub_token="*********", rate=0.1)
    assert {name: (folder / name).read_bytes() for name in untouched} == untouched
    assert (users.read_text(), (folder / "hard.txt").read_text()) == ("letmein99", "***")


def test_a_secret_of_plain_words_changes_nothing_that_a_model_needs(tmp_path, monkeypatch):
    settings = {"eot_token": "end_of_turn", "api_key": "not-needed", "password": "letmein"}
    monkeypatch.setattr(known, "_current", find_secrets(settings))
    template = "{% set eot_token='end_of_turn' %}<end_of_turn>"
    config = {"eot_token": "end_of_turn", "id2label": {"0": "not-needed"}, "label2id": {"not-needed": 0}}
    config |= {"base_model_name_or_path": "/models/not-needed/base", "chat_template": template}
    untouched = {"config.json": json.dumps(config), "chat_template.jinja": template, "a.csv": "1,not-needed"}
    given = {"given.json": '{"api_key": "not-needed", "db": "db://ada:letmein@host"}'}
    for name, text in (untouched | given | {"args.txt": "rows=3\napi_key=not-needed\n"}).items():
        (tmp_path / name).write_text(text)

    mask_files(tmp_path)
    assert {name: (tmp_path / name).read_text() for name in untouched} == untouched
    assert json.loads((tmp_path / "given.json").read_text()) == {"api_key": "***", "db": "db://ada:***@host"}
    assert (tmp_path / "args.txt").read_text() == "rows=3\napi_key=***\n"

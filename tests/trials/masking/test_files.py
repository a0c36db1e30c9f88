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

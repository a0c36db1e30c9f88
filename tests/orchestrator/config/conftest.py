import pytest

from orchestrator.config.loader import load_config
from trials.errors import InputError

REQUIRED = {
    "task": "task: text-classification",
    "model": "model: org/tiny",
    "data": "data: {files: train.csv}",
    "parameters": "parameters: {}",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The configs' folder, which is not the current one."""
    folder = tmp_path / "configs"
    folder.mkdir()
    for name in ("train.csv", "dev.csv", "train.py"):
        (folder / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return folder


@pytest.fixture
def load(folder):
    """Loads configs/x.yaml: bytes as they are, or text followed by the required keys that it lacks."""

    def load(content="", *overrides):
        if isinstance(content, str):
            missing = [line for key, line in REQUIRED.items() if f"\n{key}:" not in f"\n{content}"]
            content = "\n".join([content, *missing]).encode()
        (folder / "x.yaml").write_bytes(content)
        return load_config((folder / "x.yaml").relative_to(folder.parent), overrides)

    return load


@pytest.fixture
def refusal(load):
    def refusal(content="", *overrides):
        with pytest.raises(InputError) as caught:
            load(content, *overrides)
        return str(caught.value)

    return refusal

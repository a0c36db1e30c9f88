import json
from types import SimpleNamespace

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from orchestrator.config.json_schema import json_schema
from orchestrator.config.loader import load_config
from orchestrator.converting.conversion import convert


@pytest.fixture(scope="session")
def schema():
    return Draft202012Validator(json_schema())


@pytest.fixture
def converted(tmp_path, monkeypatch, schema):
    """Converts a sweep, given as text or as a dict, and passes the config through the schema and the loader.

    `script` is the text of train.py. Without it, the program is missing until the config is loaded.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)

    def converted(sweep, script=None):
        if isinstance(sweep, dict):
            usual = {
                "program": "train.py",
                "method": "grid",
                "metric": {"name": "eval/loss", "goal": "minimize"},
            }
            sweep = json.dumps(usual | {"parameters": {}} | sweep, indent=1)
        (tmp_path / "wandb.yaml").write_text(sweep)
        (tmp_path / "train.py").unlink(missing_ok=True)
        if script is not None:
            (tmp_path / "train.py").write_text(script)
        result = convert((tmp_path / "wandb.yaml").relative_to(tmp_path))
        (tmp_path / "config.yaml").write_text(result.text)
        tree = YAML(typ="safe").load(result.text)
        (program := tmp_path / tree["task"]).parent.mkdir(exist_ok=True)
        program.touch()
        schema.validate(tree)
        assert all(f"# {note}" in result.text.splitlines() for note in result.notes)
        loaded = load_config(tmp_path / "config.yaml")
        args = tree.get("script", {}).get("args")
        return SimpleNamespace(tree=tree, args=args, notes="\n".join(result.notes), loaded=loaded)

    return converted

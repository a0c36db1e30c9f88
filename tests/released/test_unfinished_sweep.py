"""A sweep that a release began, and that SIGTERM stopped in its second trial, ends as if undisturbed."""

import json
import shutil

import pytest

from tests.support import command, each_sample


@each_sample("unfinished-sweep")
def test_it_goes_on_under_this_release(stored, tmp_path):
    project = shutil.copytree(stored, tmp_path / "project")
    ended = command("sweep", project / "x.yaml", "--resume", "--json", "--set", "output_dir=results")
    assert ended.returncode == 0, ended.stderr
    assert "trial 002: it goes on from its checkpoint at step" in ended.stderr
    assert "trial 001" not in ended.stderr
    undisturbed = json.loads((project / "undisturbed.json").read_text())
    for found, expected in zip(json.loads(ended.stdout)["trials"], undisturbed, strict=True):
        for name, value in expected.items():
            assert found[name] == pytest.approx(value, rel=1e-4)

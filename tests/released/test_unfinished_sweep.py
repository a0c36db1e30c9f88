"""A sweep that a release began, and that SIGTERM stopped in its second trial, ends as if undisturbed."""

import json
import shutil

import pytest

from tests.support import each_sample


@each_sample("unfinished-sweep")
def test_it_goes_on_under_this_release(stored, project):
    shutil.copytree(stored, project.folder, dirs_exist_ok=True)
    (leftover := project.folder / "results" / "x" / "20260101-000000").mkdir()
    (project.root / "trials.py").write_text("raise SystemExit('the look-alike was run')")
    ended = project.start("sweep", "--resume", "--json", "--set", "output_dir=results").ends_with(0)
    assert "trial 002: it goes on from its checkpoint at step" in ended.err
    assert "trial 001" not in ended.err
    assert not leftover.exists()
    undisturbed = json.loads((stored / "undisturbed.json").read_text())
    for found, expected in zip(ended.summary["trials"], undisturbed, strict=True):
        for name, value in expected.items():
            assert found[name] == (value if name == "outcome" else pytest.approx(value, rel=1e-4))

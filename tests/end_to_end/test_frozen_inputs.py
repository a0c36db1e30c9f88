"""Edits a script and its data while `sweep` runs, and resumes it with the mended script."""

import subprocess

from tests.end_to_end.support import Records

SCRIPT = """
from pathlib import Path
import helper, scripted

def build(settings):
    value = helper.VALUE + int(Path(settings["data.files.rows"], "nested", "rows.txt").read_text())
    return scripted.build(settings) | {"compute_metrics": lambda prediction: {"recall@10": value}}
"""


def test_edits_reach_no_trial_until_a_resume_which_says_so(project):
    helper, rows = project.folder / "helper.py", project.folder / "data" / "nested" / "rows.txt"
    rows.parent.mkdir(parents=True)
    for path, text in ((helper, "VALUE = 1"), (rows, "1"), (project.folder / "edited.py", SCRIPT)):
        path.write_text(text)
    project.write_scripted(
        {"twin": [1, 2, 3]},
        task="edited:build",
        data={"files": {"rows": "data"}},
        training={"batch_size": 16, "max_steps": 15},
        search={"max_trials": 2},
        resources={"max_concurrent": 1},
    )
    git = ["git", "-C", project.folder, "-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    for arguments in (["init"], ["add", "*.py"], ["commit", "-m", "First"], ["rev-parse", "HEAD"]):
        commit = subprocess.check_output([*git, *arguments], text=True).strip()

    (project.signs / "hold-fine-1").touch()
    run = project.start("sweep", "--json")
    run.wait_for((project.signs / "held-fine-1").exists, "the first trial")
    helper.write_text("VALUE = 10")
    rows.write_text("100")
    (project.signs / "hold-fine-1").unlink()
    first = run.ends_with(0).summary
    assert [trial["score"] for trial in first["trials"]] == [2, 2]
    assert first["best"]["test_metrics"]["recall@10"] == 2
    tags = Records(first).parent.data.tags
    assert (tags["git_commit"], tags["code_fingerprint"]) == (commit, first["inputs"]["code"])

    extended = ("sweep", "--resume", "--json", "--set", "search.max_trials=3")
    assert f"{project.folder / 'data'} differs" in project.start(*extended).ends_with(2).err
    rows.write_text("1")
    second = project.start(*extended).ends_with(0).summary
    assert [trial["score"] for trial in second["trials"]] == [2, 2, 11]
    assert second["inputs"]["git commit"] == f"{commit} (dirty)"
    assert any("the code changed during the sweep" in each for each in second["best"]["caveats"])

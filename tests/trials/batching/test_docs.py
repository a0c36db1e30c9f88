"""The examples of docs/memory.md run."""

import io
import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

from tests.trials.batching.ranks import in_processes

ROOT = Path(__file__).parents[3]
*ALONE, TEAM = re.findall(r"```python\n(.*?)```", (ROOT / "docs/memory.md").read_text(), re.DOTALL)


def test_the_examples_for_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in ALONE:
        exec(example, names)
    for name in ("trainer", "weighted", "contrastive"):
        assert (names[name].exactness, 4 <= names[name].settled_batch_size < 64) == ("exact", True)


def run_script(rank, folder):
    os.chdir(folder)
    sys.argv = ["script.py", str(rank)]
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path("script.py", run_name="__main__")
    return output.getvalue().splitlines()[-1]


def test_the_example_for_a_team(tmp_path):
    (tmp_path / "script.py").write_text(ALONE[0] + TEAM)
    assert in_processes(2, run_script, tmp_path) == ["32 exact"] * 2

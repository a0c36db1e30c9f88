"""The examples of docs/memory.md run."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
*ALONE, TEAM = re.findall(r"```python\n(.*?)```", (ROOT / "docs/memory.md").read_text(), re.DOTALL)


def test_the_examples_for_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in ALONE:
        exec(example, names)
    for name in ("trainer", "weighted", "contrastive"):
        assert (names[name].exactness, 4 <= names[name].settled_batch_size < 64) == ("exact", True)


def test_the_example_for_a_team(tmp_path):
    (tmp_path / "script.py").write_text(ALONE[0] + TEAM)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback}
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "script.py", rank], **options) for rank in "01"]
    try:
        assert [rank.communicate(timeout=300)[0].splitlines()[-1] for rank in ranks] == ["32 exact"] * 2
    finally:
        for rank in ranks:
            rank.kill()

import subprocess
import sys

PROGRAM = """
import os, sys
from pathlib import Path
from orchestrator.report.terminal import Terminal
from trials.masking import known

terminal, secret = Terminal(), sys.argv[2]
known.use(known.Secrets([secret]))
terminal.warn(secret)
print("stray", secret, flush=True)
with terminal.redirected_to(Path(sys.argv[1])):
    os.write(2, f"from Ray {secret}".encode())
    raise ValueError(secret)
"""


def test_the_terminal_the_drivers_log_and_an_uncaught_error_are_masked(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "driver.log", "letmein99"]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert [*lines[:2], lines[-1]] == ["warning: ***", "stray ***", "ValueError: ***"]
    assert (tmp_path / "driver.log").read_text() == "from Ray ***"

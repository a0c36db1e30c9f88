"""Runs commands one after another in this process, so that they share the import of transformers.

It takes a JSON list of argument lists, and a file. To the file it writes each command's exit status, its
output, and the modules that were imported by its end.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from orchestrator.cli.app import app


def run(arguments):
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        status = app(arguments, standalone_mode=False) or 0
        sys.stdout.flush()
        streams = {"out": Path(out.name).read_text(), "err": Path(err.name).read_text()}
    return {"status": status, "imported": list(sys.modules), **streams}


def run_all(commands, folder):
    """Runs the commands in a new process, and returns the result of each."""
    results = folder / "results.json"
    subprocess.run([sys.executable, __file__, json.dumps(list(commands)), results], check=True)
    return [SimpleNamespace(**each) for each in json.loads(results.read_text())]


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps([run(each) for each in json.loads(sys.argv[1])]))

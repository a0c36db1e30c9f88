"""Times a sweep of one trivial trial, as a whole command, against an earlier commit of this repository.

    scripts/loopback python -m benchmarks.startup [--against COMMIT] [--rounds N]

The two take turns, each run with a new MLflow store. Run it on a machine that does nothing else.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
RELEASE = "4939e43"
PACKAGES = ("orchestrator", "trials", "benchmarks")
CONFIG = {
    "task": "benchmarks.trivial_trial:build",
    "training": {"batch_size": 1, "max_steps": 1},
    "parameters": {"training.learning_rate": {"min": 3e-5, "max": 3e-3, "log": True}},
    "search": {"max_trials": 1, "method": "tpe"},
    "resources": {"gpus": 0},
}


def trivial(against: str = RELEASE, rounds: int = 5) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        trees = {against: Path(folder, "earlier"), "this tree": Path(folder, "now")}
        _unpack(against, trees[against])
        for package in PACKAGES:  # Both are plain folders, so that neither pays for asking git.
            shutil.copytree(REPOSITORY / package, trees["this tree"] / package)
        compileall.compile_dir(folder, quiet=1)
        seconds: dict[str, list[float]] = {name: [] for name in trees}
        for _ in range(rounds):
            for name, tree in trees.items():
                seconds[name].append(_time_a_sweep(tree))
    for name, each in seconds.items():
        yield f"{name}: median {statistics.median(each):.1f} s, from {min(each):.1f} to {max(each):.1f}"
    earlier, now = map(statistics.median, seconds.values())
    yield f"{earlier / now:.2f} times as fast"


def _unpack(commit: str, folder: Path) -> None:
    folder.mkdir()
    archive = subprocess.check_output(["git", "-C", str(REPOSITORY), "archive", commit, *PACKAGES])
    subprocess.run(["tar", "-x", "-C", str(folder)], input=archive, check=True)


def _time_a_sweep(tree: Path) -> float:
    """Runs in `tree`, and with it first on the path of every process, ahead of an installed copy."""
    environment = os.environ | {"PYTHONPATH": str(tree)}
    environment.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "sweep.json")
        config.write_text(json.dumps(CONFIG))
        command = [sys.executable, "-m", "orchestrator", "sweep", "--json", str(config)]
        began = time.monotonic()
        ended = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
        seconds = time.monotonic() - began
    if ended.returncode or "warning:" in ended.stderr or not json.loads(ended.stdout)["mlflow"]["run_id"]:
        raise RuntimeError(f"the sweep in {tree} has not ended cleanly:\n{ended.stderr[-4000:]}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=5, metavar="N")
    options = parser.parse_args()
    for line in trivial(options.against, options.rounds):
        print(f"trivial: {line}", flush=True)


if __name__ == "__main__":
    main()

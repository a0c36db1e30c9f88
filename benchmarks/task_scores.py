"""Runs example sweeps, and sets each winner's score beside the untrained model's.

    DATA_DIR=... python -m benchmarks.task_scores configs/wnut17.yaml [CONFIG ...] [--set KEY=VALUE]

Both are scored on the validation split, with the winner's settings. The untrained model is the one that the
winning trial started from: the pretrained weights, with a random head if the task needs one.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from orchestrator.config.loader import LoadedConfig, load_config
from trials.data.loading import load_splits
from trials.spec import TrialSpec
from trials.tasks import find_task
from trials.training.setup.components import built_in_components
from trials.training.setup.trainer import build_trainer

HEADINGS = ("Config", "Metric", "Untrained", "Winner", "On test", "Limit", "Batch", "Settled")


def sweep(path: Path, overrides: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "orchestrator", "sweep", str(path), "--json"]
    command += [f"--set={override}" for override in overrides]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def untrained_score(loaded: LoadedConfig, params: dict[str, Any]) -> float:
    task, metric, source = loaded.config.task, loaded.config.metric, loaded.data_source(params)
    if source is None:
        raise SystemExit(f"{loaded.path}: only built-in tasks can be scored untrained")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        splits = load_splits(source, find_task(task).roles, Path(folder))
        settings = loaded.settings(params)
        spec = TrialSpec(
            task, settings, splits, metric.name, metric.goal, folder, source.folder, loaded.memory()
        )
        return build_trainer(spec, built_in_components(spec, for_test=False)).evaluate()[
            f"eval_{metric.name}"
        ]


def measure(path: Path, overrides: list[str]) -> list[object]:
    loaded = load_config(path, overrides)
    summary = sweep(path, overrides)
    best, metric = summary["best"], loaded.config.metric.name
    winner = next(trial for trial in summary["trials"] if trial["trial_id"] == best["trial_id"])
    scores = untrained_score(loaded, best["params"]), best["score"], (best["test_metrics"] or {}).get(metric)
    return [
        path.stem,
        metric,
        *("none" if score is None else f"{score:.3f}" for score in scores),
        loaded.config.memory.limit or "none",
        winner["batch_size"],
        winner["settled_batch_size"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    for path in arguments.configs:
        print(f"| {' | '.join(map(str, measure(path, arguments.overrides)))} |", flush=True)


if __name__ == "__main__":
    main()

"""Measures this project against the stock stack. Run it on a machine that does nothing else.

    DATA_DIR=... python -m benchmarks.sweeps [MEASURE ...]

docs/speed.md says what each measure is.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy

from benchmarks.commands import Run, ours, stock
from orchestrator.ledger.events import Reported, TrialEnded, TrialLaunched
from trials.records import Progress

MODEL = "google/bert_uncased_L-2_H-128_A-2"
RATES = {"min": 3e-5, "max": 3e-3, "log": True}
LOGICAL_GPUS = {
    "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 16, "GPU": 2}),
    "CUDA_VISIBLE_DEVICES": "98,99",  # Devices that do not exist keep them logical on any machine.
    "TRIALS_LOGICAL_GPUS": "1",
}
_DATA = {"mts_dialog": ("validation.csv", "label", 512), "banking77": ("test.csv", "category", 128)}


def classification(data: str, epochs: int, parameters: dict[str, Any], **more: Any) -> dict[str, Any]:
    folder, (validation, label, length) = Path(os.environ["DATA_DIR"], data).resolve(), _DATA[data]
    files = {"train": str(folder / "train.csv"), "validation": str(folder / validation)}
    return {
        "task": "text-classification",
        "model": {"name": MODEL, "config": {}},
        "data": {"files": files, "columns": {"label": label}, "max_length": length},
        "training": {"num_train_epochs": epochs},
        "parameters": parameters,
        "resources": {"gpus": 0},
    } | more


def grid(data: str, max_length: int | None = None) -> Iterator[str]:
    config = classification(
        data, 2, {"training.learning_rate": [3e-4, 1e-3], "training.batch_size": [32, 128]}
    )
    config["data"]["max_length"] = max_length or config["data"]["max_length"]
    runs = {"ours": ours(config), "stock": stock(config), "grouped": stock(config, "--group-by-length")}
    for name, run in runs.items():
        speed = runs["stock"].seconds / run.seconds
        yield f"{name}: {run.seconds:.0f} s, {speed:.2f} times stock's speed, best accuracy {run.best:.3f}"


def steps() -> Iterator[str]:
    counts = {"equal-32": 300, "limit-mts-32": 15, "limit-banking-32": 200, "limit-banking-128": 50}
    for case, count in counts.items():
        command = [sys.executable, "-m", "benchmarks.step", case, f"--steps={count}", "--json"]
        for name, each in json.loads(subprocess.check_output(command))[case].items():
            settled = each["settled_batch_size"]
            yield f"{case}, {name}: {each['step_ms']:.1f} ms, speed {each['speed']:.3f}, size {settled}"


def accuracy() -> Iterator[str]:
    """Repeats the grid's best setting on Banking77 over several seeds, with dropout and without."""
    for dropout, seeds in ((0.1, list(range(1, 15))), (0.0, [1, 2])):
        space = {"training.learning_rate": [1e-3], "training.batch_size": [32], "training.seed": seeds}
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        config = classification("banking77", 2, space, model={"name": MODEL, "config": rates})
        found = {"ours": ours(config).summary["trials"], "stock": stock(config).evaluations[1::2]}
        for name, trials in found.items():
            scores = [round(each["score"], 3) for each in trials]
            mean, deviation = statistics.mean(scores), statistics.stdev(scores)
            yield f"dropout {dropout}, {name}: {scores}, mean {mean:.3f}, standard deviation {deviation:.3f}"


def search() -> Iterator[str]:
    """Times how soon this project, with up to twice the trials, reaches the accuracy that stock ends on."""
    space = {"training.learning_rate": RATES, "training.batch_size": [16, 32, 64, 128]}
    config, trials, over_whole, over_first = classification("banking77", 2, space), 10, [], []
    for seed in range(3):
        theirs = stock(config | {"search": {"max_trials": trials, "seed": seed}})
        mine = ours(
            config | {"search": {"max_trials": 2 * trials, "seed": seed}, "metric": {"target": theirs.best}}
        )
        seconds, reached = mine.seconds_to(theirs.best), theirs.seconds_to(theirs.best)
        over_whole.append(theirs.seconds / seconds)
        over_first.append(reached / seconds)
        yield (
            f"seed {seed}: stock had {theirs.best:.3f} at {reached:.0f} s, ended at {theirs.seconds:.0f} s; "
            f"ours at {seconds:.0f} s (best {mine.best:.3f}, {len(mine.summary['trials'])} trials)"
        )
    yield f"median: {statistics.median(over_whole):.2f} times sooner than stock ended"
    yield f"median: {statistics.median(over_first):.2f} times sooner than stock first reached it"


def memory_cache() -> Iterator[str]:
    space = {"training.learning_rate": RATES, "training.batch_size": [32, 128], "data.max_length": [32, 64]}
    config = classification("banking77", 1, space, search={"max_trials": 20}, memory={"limit": "105MB"})
    config["data"]["max_rows"] = 512
    run = ours(config)
    seen, ooms = set(), {True: 0, False: 0}
    for trial in run.summary["trials"]:
        setting = trial["params"]["training.batch_size"], trial["params"]["data.max_length"]
        ooms[setting in seen] += trial["oom_count"]
        seen.add(setting)
    yield f"OOM events: {ooms[False]} in the {len(seen)} settings' first trials, {ooms[True]} in the rest"
    cold, gaps = _waits(run)
    gap = statistics.median(gaps)
    yield f"cold start {cold:.1f} s; between trials {gap:.2f} s ({gap / cold:.2f}), at most {max(gaps):.2f} s"


def _waits(run: Run) -> tuple[float, list[float]]:
    """Returns the waits for a first step to end: from the first launch, and from each earlier trial's end."""
    stepped: dict[str, float] = {}
    for event in run.events:
        if (
            isinstance(event, Reported)
            and isinstance(event.record, Progress)
            and event.record.settled_batch_size
        ):
            stepped.setdefault(event.trial, event.time)
    launches = [event for event in run.events if isinstance(event, TrialLaunched)]
    ends = [event.time for event in run.events if isinstance(event, TrialEnded)]
    cold = list(itertools.takewhile(lambda event: event.time < ends[0], launches))
    gaps = [stepped[launch.trial] - end for end, launch in zip(ends, launches[len(cold) :], strict=False)]
    return stepped[cold[0].trial] - cold[0].time, gaps


def scale() -> Iterator[str]:
    costs = []
    for trials in (200, 2000):
        run = ours(
            {
                "task": "benchmarks.trivial_trial:build",
                "training": {"batch_size": 1, "max_steps": 1},
                "parameters": {"training.learning_rate": RATES},
                # The default's first 100 samples cost more, which would flatter the ratio.
                "search": {"max_trials": trials, "method": "tpe"},
                "resources": {"gpus": 0},
            }
        )
        # It counts from the twentieth trial's end, when the imports are done and the store exists.
        began = [event.time for event in run.events if isinstance(event, TrialEnded)][19]
        times, cpu, memory = zip(*run.samples, strict=True)
        costs.append((cpu[-1] - numpy.interp(began, times, cpu)) / (trials - 20))
        yield (
            f"{trials} trials: {run.seconds:.0f} s; the driver took {costs[-1] * 1000:.0f} ms of CPU a trial "
            f"({costs[-1] / costs[0]:.2f} times), and at most {max(memory) / 1e6:.0f} MB"
        )


def sharing(busy: float, steps: int) -> Iterator[str]:
    """Runs 16 trials on two logical GPUs, whose stand-in each trial keeps `busy` for that part of a step."""
    seconds = {}
    with tempfile.TemporaryDirectory() as locks, mock.patch.dict(os.environ, LOGICAL_GPUS):
        for gpus in (1, "auto"):
            run = ours(
                {
                    "task": "benchmarks.stand_in:build",
                    "model": {"locks": locks, "busy": busy, "steps": steps},
                    "training": {"batch_size": 1, "num_train_epochs": 1},
                    "parameters": {"training.seed": list(range(16))},
                    "search": {"max_trials": 16},
                    "resources": {"gpus": gpus},
                }
            )
            seconds[gpus], cost = run.seconds, run.summary["device_seconds"]
            speed = seconds[1] / run.seconds
            yield f"gpus {gpus}: {run.seconds:.0f} s, {speed:.2f} times as fast, {cost:.0f} device-seconds"


MEASURES: dict[str, Callable[[], Iterator[str]]] = {
    "grid-mts": partial(grid, "mts_dialog"),
    "grid-banking": partial(grid, "banking77"),
    "grid-short": partial(grid, "banking77", max_length=16),
    "accuracy": accuracy,
    "steps": steps,
    "memory-cache": memory_cache,
    "search": search,
    "scale": scale,
    "sharing-idle": partial(sharing, busy=0.25, steps=600),
    "sharing-busy": partial(sharing, busy=1.0, steps=200),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"any of {', '.join(MEASURES)}")
    names = parser.parse_args().measures or list(MEASURES)
    if unknown := set(names) - set(MEASURES):
        parser.error(f"no such measure: {', '.join(sorted(unknown))}. Choose from {', '.join(MEASURES)}")
    if "DATA_DIR" not in os.environ:
        parser.error(f"set DATA_DIR to the folder that holds {' and '.join(_DATA)}")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    for name in names:
        for line in MEASURES[name]():
            print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()

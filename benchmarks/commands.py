"""Runs and times whole commands: this project's sweep, and the stock stack's."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.events import Event, Reported
from trials.records import Evaluated

SAMPLE_SECONDS = 0.2


@dataclass
class Run:
    began: float
    seconds: float = 0
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # each with a score and a time
    events: list[Event] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    samples: list[tuple[float, float, int]] = field(default_factory=list)  # the driver's time, CPU and memory

    @property
    def best(self) -> float:
        return max(each["score"] for each in self.evaluations)

    def seconds_to(self, score: float) -> float:
        times = (each["time"] for each in self.evaluations if each["score"] >= score)
        return min(times, default=float("inf")) - self.began


def ours(config: dict[str, Any]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        run, output = _run(["orchestrator", "sweep", "--json"], config, Path(folder))
        run.summary = json.loads(output)
        run.events = [event for event, _ in read_events(Path(run.summary["directory"], "ledger.jsonl"))]
    run.evaluations = [
        {"score": event.record.score, "time": event.time}
        for event in run.events
        if isinstance(event, Reported) and isinstance(event.record, Evaluated)
    ]
    return run


def stock(config: dict[str, Any], *options: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        run, output = _run(["orchestrator.selftest.stock_sweep", *options], config, Path(folder))
    run.evaluations = json.loads(output.splitlines()[-1])
    return run


def _run(module: list[str], config: dict[str, Any], folder: Path) -> tuple[Run, str]:
    """Runs one command, which starts with a new MLflow store and an empty memory cache."""
    path, out, err = folder / "sweep.json", folder / "out", folder / "err"
    path.write_text(json.dumps(config | {"output_dir": str(folder / "sweeps")}, indent=1))
    run = Run(time.time())
    with out.open("w") as stdout, err.open("w") as stderr:
        process = psutil.Popen([sys.executable, "-m", *module, str(path)], stdout=stdout, stderr=stderr)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            run.samples.append((time.time(), sum(process.cpu_times()[:2]), process.memory_info().rss))
        time.sleep(SAMPLE_SECONDS)
    run.seconds = time.time() - run.began
    if process.returncode:
        print(err.read_text()[-4000:], file=sys.stderr)
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return run, out.read_text()

"""Times one small grid as whole commands: stock beside ours, on whole and on shared GPUs."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from orchestrator.tracking.connection import QUIET_ENVIRONMENT
from trials.selftest.child import how_it_ended, kill_tree
from trials.selftest.isolation import Isolation, caches_in, failure
from trials.selftest.results import Result, Row
from trials.selftest.suite import DRIVER, SECONDS, SEED, SHORT_STEPS
from trials.selftest.workloads import ENOUGH_BYTES, GB, Workload, short_texts
from trials.spec import LOG
from trials.tasks import SELFTEST_TASK
from trials.worker.process import SPARE_NOTE

STOCK, OURS = "sweep, stock", "sweep, ours"
STOCK_SHARED, OURS_SHARED = "sweep, stock, shared", "sweep, ours, shared"
SWEEPS = (STOCK, OURS, OURS_SHARED, STOCK_SHARED)
STOCK_SHARE = 0.25
TRIALS_A_GPU, MAX_TRIALS, TRIALS_ON_CPU = 6, 24, 2
# A trial is sized to train for about this long, so that a slow GPU ends in time too.
TRIAL_SECONDS, MIN_STEPS, MAX_STEPS = 4, 10, 300
SWEEP_SECONDS = 360
MAX_ROUNDING_GAP = 0.01  # between two runs' losses
MAX_RAY_PATH = 28  # Ray's sockets lie deep under this folder, and a socket's path has at most 107 bytes.
_WRITE_INPUTS = "trials.selftest.sweep_inputs:write_inputs"
_STOCK_PROGRAM = ("orchestrator.selftest.stock_sweep", "--offline")
_OUR_PROGRAM = ("orchestrator", "sweep", "--json")
# By default Ray probes a public DNS server for its own address.
_RAY_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_ADVICE = "Its last output follows. If it was only slow, try again while nothing else runs"
_SHARING_ADVICE = "Sharing should change no result. Use whole GPUs here, and report it with `selftest --json`"


@dataclass(frozen=True)
class Place:
    """Says where the sweeps run."""

    name: str
    address: str
    shared: Path  # Every node sees this folder.
    gpus: int  # Ray schedules these, which may be logical.


def time_sweeps(
    place: Place, scratch: Path, isolation: Isolation, rows: Sequence[Row], deadline: float
) -> Iterator[Row]:
    """Sizes the grid by the machines' `rows`. The last sweep is left out if it may pass the `deadline`."""
    drivers = [row for row in rows if row.check == DRIVER]
    kinds = sorted({row.device for row in drivers})
    devices = " and ".join(kinds)
    if any(row.result.status == "failed" and row.device == "CPU" for row in drivers):
        place, devices = replace(place, gpus=0), "CPU"
    has_gpu = place.gpus > 0 and devices != "CPU"
    workload, steps = short_texts(has_gpu), _steps(rows) if has_gpu else MIN_STEPS
    trials = min(TRIALS_A_GPU * place.gpus, MAX_TRIALS) if has_gpu else TRIALS_ON_CPU
    advice = f"Check that {place.shared.parent} has 3 GB free"
    inputs = place.shared, workload, steps
    if unwritten := isolation.run(_WRITE_INPUTS, *inputs, seconds=SECONDS, gpus=(), advice=advice):
        yield Row("sweeps", place.name, devices, 0, unwritten)
        return
    isolation.close()
    grid, whole = _grid(place, scratch, workload, trials), min(place.gpus, 1)
    timed: dict[str, Row] = {}
    least_free = min(row.result.figures.get("free_bytes", 0) for row in drivers)
    is_repeatable = len(kinds) == 1 and all(
        row.result.status == "passed" for row in rows if row.check == SEED
    )
    for name, gpus in zip(SWEEPS, (whole, whole, "auto", STOCK_SHARE), strict=True):
        began = time.monotonic()
        if gpus != whole and not place.gpus:
            result = Result("skipped", "it needs a GPU")
        elif name == STOCK_SHARED and has_gpu and least_free < ENOUGH_BYTES:
            result = Result("skipped", f"four stock trials need {ENOUGH_BYTES // GB} GB of free GPU memory")
        elif name == STOCK_SHARED and began + timed[STOCK].seconds > deadline:
            result = Result("skipped", "it would take the self-test over its time")
        else:
            result = _sweep(name, grid | {"resources": {"gpus": gpus}}, scratch)
        timed[name] = row = Row(name, place.name, devices, time.monotonic() - began, result)
        row = _compared(row, timed, trials, steps) if result.status == "measured" else row
        yield replace(row, result=_judged(row.result, is_repeatable))


def _judged(result: Result, is_repeatable: bool) -> Result:
    gap = result.figures.get("loss_gap", 0)
    if gap > MAX_ROUNDING_GAP and is_repeatable:
        return replace(result, status="failed", advice=_SHARING_ADVICE)
    if gap > (0 if is_repeatable else MAX_ROUNDING_GAP):
        return replace(result, status="warning", advice=_SHARING_ADVICE)
    if spare := result.figures.get("spare_process"):
        return replace(result, status="warning", advice=f"Trials start slowly here. {spare}")
    return result


def _steps(rows: Sequence[Row]) -> int:
    times = [
        row.result.figures["stock_ms"] for row in rows if row.check == SHORT_STEPS and row.result.figures
    ]
    return min(max(round(1000 * TRIAL_SECONDS / max(times)), MIN_STEPS), MAX_STEPS) if times else MIN_STEPS


def _grid(place: Place, scratch: Path, workload: Workload, trials: int) -> dict[str, Any]:
    files = {name: str(place.shared / f"{name}.csv") for name in ("train", "validation")}
    return {
        "task": SELFTEST_TASK,
        "model": {"name": str(place.shared / "model")},
        "data": {"files": files, "columns": {"label": "label"}, "max_length": workload.lengths[1]},
        "training": {"num_train_epochs": 1, "batch_size": workload.batch_size},
        "parameters": {"training.learning_rate": [(10 + number) / 1e6 for number in range(trials)]},
        "metric": "loss",  # Unlike accuracy, it shows any change. The stock sweep ignores the key.
        "output_dir": str(scratch / "output"),
        "storage": str(place.shared / "storage"),
        "ray": {"address": place.address},
    }


def _sweep(name: str, config: dict[str, Any], scratch: Path) -> Result:
    is_stock = name in (STOCK, STOCK_SHARED)
    if is_stock:  # Its workers may not see this process's variables, and would download kernels.
        config = config | {"model": config["model"] | {"config": {"use_kernels": False}}}
    path, out, log = (scratch / f"sweep.{suffix}" for suffix in ("json", "out", "log"))
    path.write_text(json.dumps(config, indent=1))
    program = _STOCK_PROGRAM if is_stock else _OUR_PROGRAM
    with _folder_for_ray() as ray_folder:
        environment, began = _environment(config, scratch, ray_folder), time.monotonic()
        problem = _run([sys.executable, "-m", *program, str(path)], environment, out, log)
        figures = {"seconds": time.monotonic() - began, "gpus": config["resources"]["gpus"]}
    logs = (path.read_text(errors="replace") for path in Path(config["output_dir"]).rglob(LOG))
    notes = (line for text in logs for line in text.splitlines() if line.startswith(SPARE_NOTE))
    figures["spare_process"] = next(notes, None)
    for key in ("output_dir", "storage"):  # Each sweep starts with a new store and an empty memory cache.
        shutil.rmtree(config[key], ignore_errors=True)
    if problem:
        return failure(problem, _ADVICE, log)
    try:
        return Result("measured", "", figures=figures | _scores(out.read_text(), is_stock))
    except ValueError as error:
        return failure(f"its result cannot be used: {error}", _ADVICE, log)


def _scores(output: str, is_stock: bool) -> dict[str, Any]:
    if is_stock:
        return {"accuracies": [each["score"] for each in json.loads(output.strip().rpartition("\n")[2])]}
    summary = json.loads(output)
    for trial in summary["trials"]:
        if trial["outcome"] != "completed":
            raise ValueError(f"trial {trial['trial_id']} {trial['outcome']}: {trial['reason']}")
    return {
        "losses": [each["score"] for each in summary["trials"]],
        "device_seconds": summary["device_seconds"],
    }


def _folder_for_ray() -> tempfile.TemporaryDirectory[str]:
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    fits = len(parent) <= MAX_RAY_PATH and os.access(parent, os.W_OK)
    return tempfile.TemporaryDirectory(prefix="", dir=parent if fits else "/tmp", ignore_cleanup_errors=True)


def _environment(config: dict[str, Any], scratch: Path, ray_folder: str) -> dict[str, str]:
    """Keeps a sweep offline, away from the user's MLflow store, and its files within these folders."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    if config["ray"]["address"] == "local":  # Without a token, Ray would write one to the home folder.
        kept |= _RAY_ON_LOOPBACK | {"RAY_TMPDIR": ray_folder, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return kept | QUIET_ENVIRONMENT | {"HF_HUB_OFFLINE": "1"} | caches_in(scratch)


def _run(command: list[str], environment: dict[str, str], out: Path, log: Path) -> str:
    """Returns what went wrong, if anything did."""
    with out.open("w") as stdout, log.open("w") as stderr:
        process = subprocess.Popen(
            command, env=environment, stdout=stdout, stderr=stderr, start_new_session=True
        )
    try:
        return f"the command {how_it_ended(code)}" if (code := process.wait(SWEEP_SECONDS)) else ""
    except subprocess.TimeoutExpired:
        return f"it did not end within {SWEEP_SECONDS} s"
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
            process.wait()
        for pid in psutil.pids():  # Ray's agents outlive their driver for a while.
            with suppress(OSError):
                if pid and os.getsid(pid) == process.pid:
                    kill_tree(pid)


def _compared(row: Row, timed: dict[str, Row], trials: int, steps: int) -> Row:
    figures: dict[str, Any] = row.result.figures | {"trials": trials, "steps": steps}
    where = f" with gpus: {figures['gpus']}" if figures["gpus"] else ""
    detail = f"{trials} trials of {steps} steps{where} took {figures['seconds']:.1f} s"
    if row.check != STOCK and (stock := timed[STOCK].result.figures):
        figures["speed"] = stock["seconds"] / figures["seconds"]
        detail += f": {figures['speed']:.2f} times the speed of `{STOCK}`"
    if row.check == OURS_SHARED and (whole := timed[OURS].result.figures):
        figures["speed_over_whole"] = whole["seconds"] / figures["seconds"]
        figures["loss_gap"] = max(abs(a - b) for a, b in zip(whole["losses"], figures["losses"], strict=True))
        detail += f"; {figures['speed_over_whole']:.2f} times that of `{OURS}`"
        detail += f", whose losses differ by {figures['loss_gap']:.2g}"
    return replace(row, result=replace(row.result, detail=detail, figures=figures))

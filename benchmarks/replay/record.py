"""Records the tables in benchmarks/curves, each by one grid sweep.

DATA_DIR=... scripts/loopback python -m benchmarks.replay.record [TABLE ...]
"""

import argparse
import csv
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.commands import Run, ours
from benchmarks.replay.recorded_trial import EARLY_EPOCHS
from benchmarks.sweeps import MODEL
from orchestrator.ledger.events import Reported
from trials.records import Progress

CURVES = Path(__file__).parents[1] / "curves"
RATES = [1e-5, 5e-5, 1.5e-4, 3e-4, 6e-4, 1.2e-3, 2.5e-3, 5e-3, 1e-2]
_TABLES: dict[str, dict[str, Any]] = {
    "banking77": {
        "data": {"folder": "banking77", "label": "category", "held_out": ["test.csv"], "rows": 1200},
        "epochs": 5,
        "parameters": {"training.learning_rate": RATES, "training.batch_size": [16, 32, 64, 128]},
    },
    "mts_dialog": {
        "data": {"folder": "mts_dialog", "rows": 600, "max_length": 32},
        "epochs": 6,
        "parameters": {"training.learning_rate": RATES, "training.batch_size": [8, 16, 32, 64]},
    },
    "wnut17": {
        "data": {
            "folder": "wnut17",
            "text": "tokens",
            "label": "ner_tags",
            "train": ["train.jsonl"],
            "held_out": ["validation.jsonl", "test.jsonl"],
            "rows": 800,
        },
        "epochs": 4,
        "parameters": {
            "training.learning_rate": RATES,
            "training.batch_size": [8, 32],
            "training.warmup_steps": [0, 0.2],
        },
    },
    "go_emotions_lora": {
        "data": {"folder": "go_emotions", "label": "labels", "rows": 1200},
        "epochs": 4,
        "parameters": {
            "training.learning_rate": [2e-5, 1e-4, *RATES[3:], 3e-2],
            "model.lora.rank": [2, 16],
            "training.batch_size": [16, 64],
        },
    },
    "banking77_lora": {
        "data": {"folder": "banking77", "label": "category", "held_out": ["test.csv"], "rows": 1200},
        "epochs": 4,
        "parameters": {
            "training.learning_rate": [2e-5, 1e-4, *RATES[3:], 3e-2],
            "model.lora.rank": [2, 16],
            "training.batch_size": [16, 64],
        },
    },
    "go_emotions": {
        "data": {"folder": "go_emotions", "label": "labels", "rows": 1200, "max_length": 32},
        "epochs": 4,
        "parameters": {
            "training.learning_rate": [3e-6, *RATES[:-1]],
            "training.batch_size": [16, 64],
            "training.lr_scheduler_type": ["linear", "constant"],
        },
    },
}
# A table whose name ends so is of the other half of the data.
EARLIER = ".earlier"
NAMES = [*_TABLES, *(name + EARLIER for name in ("banking77", "wnut17", "mts_dialog", "banking77_lora"))]


def grid_config(name: str) -> dict[str, Any]:
    table = _TABLES[name.removesuffix(EARLIER)]
    data = {
        "text": "text",
        "label": "label",
        "train": ["train.csv"],
        "held_out": ["validation.csv", "test.csv"],
    }
    data |= {"max_length": 48} | table["data"] | {"half": int(name.endswith(EARLIER))}
    return {
        "task": "benchmarks.replay.recorded_trial:build",
        "model": {"name": MODEL},
        "data": data | {"folder": str(Path(os.environ["DATA_DIR"], data["folder"]).resolve())},
        "training": {
            "num_train_epochs": table["epochs"],
            "logging_strategy": "epoch",
        },
        "parameters": table["parameters"],
        "metric": {"name": "score", "goal": "maximize"},
        "resources": {"gpus": 0},
        "keep_models": 1,
    }


def table_rows(run: Run, epochs: int) -> Iterator[dict[str, Any]]:
    """Yields a row for each evaluation that was due. Those after a divergence are nan."""
    for trial in run.summary["trials"]:
        if trial["outcome"] not in ("completed", "diverged"):
            raise SystemExit(f"trial {trial['trial_id']} is {trial['outcome']}: {trial['reason']}")
        loss, found = math.nan, []
        for event in run.events:
            if (
                isinstance(event, Reported)
                and event.trial == trial["trial_id"]
                and isinstance(event.record, Progress)
            ):
                metrics = event.record.metrics
                loss = metrics.get("train_loss", loss)
                if "eval_score" in metrics:
                    found.append((loss, metrics["eval_score"], metrics["eval_test_score"]))
        due = [*EARLY_EPOCHS, *range(1, epochs + 1)]
        if trial["outcome"] == "diverged":
            found += [(math.nan,) * 3] * (len(due) - len(found))
        params = {key.partition(".")[2].replace(".", "_"): value for key, value in trial["params"].items()}
        for epoch, numbers in zip(due, found, strict=True):
            named = zip(("train_loss", "validation_score", "test_score"), numbers, strict=True)
            yield params | {"epoch": epoch} | {column: f"{number:.4f}" for column, number in named}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(NAMES)}")
    names = parser.parse_args().tables or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no such table: {', '.join(sorted(unknown))}. Choose from {', '.join(NAMES)}")
    if "DATA_DIR" not in os.environ:
        parser.error("set DATA_DIR to the folder that holds the datasets")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    for name in names:
        config = grid_config(name)
        run = ours(config)
        rows = list(table_rows(run, config["training"]["num_train_epochs"]))
        with (CURVES / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        print(f"{name}: {len(rows)} rows in {run.seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()

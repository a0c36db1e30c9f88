"""Times training steps against a stock Trainer's. It needs only torch, transformers and accelerate.

    DATA_DIR=... python -m benchmarks.step [CASE ...] [--steps 12] [--device cuda] [--json]

A step runs from one optimizer update to the next, so it includes fetching and collating. All contenders of a
case take their steps in turn, which spreads a busy machine's noise evenly. The clock is the process's CPU
time on the CPU, with one thread, and the wall on a GPU. The first step, with the probes, is timed apart.
"""

import argparse
import contextlib
import csv
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import Trainer

from trials.batching import AutoBatchTrainer, BatchCollapsed
from trials.selftest.timings.turns import UNTIMED_STEPS, step_seconds
from trials.units import MB

MODEL = "google/bert_uncased_L-2_H-128_A-2"
LABEL_COLUMNS = {"banking77": "category", "mts_dialog": "label"}
AMPLE_LIMIT = "1000GB"
LIMIT_PRECISION = 0.005


@dataclass(frozen=True)
class Case:
    data: str
    max_length: int
    batch_size: int
    contenders: tuple[str, ...] = ("stock", "ours", "grouped")  # the first is the baseline
    equal_lengths: bool = False


_LIMITS = ("ample limit", "quarter limit", "ours")
CASES = {
    "mts-32": Case("mts_dialog", 512, 32),
    "mts-128": Case("mts_dialog", 512, 128),
    "banking-32": Case("banking77", 128, 32),
    "banking-128": Case("banking77", 128, 128),
    "equal-32": Case("mts_dialog", 32, 32, ("stock", "ours"), equal_lengths=True),
    "limit-mts-32": Case("mts_dialog", 512, 32, _LIMITS),
    "limit-banking-32": Case("banking77", 128, 32, _LIMITS),
    "limit-banking-128": Case("banking77", 128, 128, _LIMITS),
}


class Bench:
    def __init__(self, case: Case, device: str, model: str, folder: str) -> None:
        self._case, self._device, self._model, self._folder = case, device, model, folder
        with Path(os.environ["DATA_DIR"], case.data, "train.csv").open(newline="", encoding="utf-8") as file:
            table = [(row["text"], row[LABEL_COLUMNS[case.data]]) for row in csv.DictReader(file)]
        self._classes = sorted({label for _, label in table})
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        encoded = self._tokenizer([text for text, _ in table], truncation=True, max_length=case.max_length)
        self._rows = [
            {name: column[at] for name, column in encoded.items()} | {"labels": self._classes.index(label)}
            for at, (_, label) in enumerate(table)
            if not case.equal_lengths or len(encoded["input_ids"][at]) == case.max_length
        ]

    def contender(self, name: str, steps: int) -> Any:
        if name == "stock":
            return self._trainer(Trainer, steps)
        if name == "grouped":
            return self._trainer(Trainer, steps, sampling="group_by_length")
        if name == "quarter limit":
            return self._trainer(AutoBatchTrainer, steps, memory_limit=self._limit_for_a_quarter())
        limit = AMPLE_LIMIT if name == "ample limit" else None
        return self._trainer(AutoBatchTrainer, steps, memory_limit=limit)

    def _limit_for_a_quarter(self) -> int:
        """Searches for the least limit that fits a quarter of the batch, as a run's peak omits the probes."""
        low, high = 0, 64 * MB
        while not self._fits_a_quarter(high):
            low, high = high, 2 * high
        while high - low > high * LIMIT_PRECISION:
            middle = (low + high) // 2
            low, high = (low, middle) if self._fits_a_quarter(middle) else (middle, high)
        return high

    def _fits_a_quarter(self, limit: int) -> bool:
        sizes = dict.fromkeys(("min_batch_size", "max_micro_batch"), self._case.batch_size // 4)
        try:
            self._trainer(AutoBatchTrainer, 1, memory_limit=limit, **sizes).train()
        except BatchCollapsed:
            return False
        return True

    def _trainer(self, cls: type[Trainer], steps: int, sampling: str = "random", **options: Any) -> Any:
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            self._model, num_labels=len(self._classes)
        )
        args = transformers.TrainingArguments(
            self._folder,
            per_device_train_batch_size=self._case.batch_size,
            max_steps=steps,
            train_sampling_strategy=sampling,
            dataloader_drop_last=True,
            dataloader_pin_memory=self._device != "cpu",
            use_cpu=self._device == "cpu",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorWithPadding(self._tokenizer)
        return cls(model=model, args=args, train_dataset=self._rows, data_collator=collator, **options)


def measure(case: Case, steps: int = 12, device: str = "cpu", model: str = MODEL) -> dict[str, Any]:
    """Returns each contender's time a step, speed over the baseline's, first step's time and sizes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        torch.set_num_threads(1)
        bench = Bench(case, device, model, folder)
        trainers = [bench.contender(name, UNTIMED_STEPS + steps) for name in case.contenders]
        times = step_seconds(trainers, device)
    totals = [sum(seconds[UNTIMED_STEPS:]) for seconds in times]
    return {
        name: {
            "step_ms": 1000 * total / steps,
            "speed": totals[0] / total,
            "first_step_ms": 1000 * seconds[0],
            "settled_batch_size": getattr(trainer, "settled_batch_size", None),
            "late_ooms": len(getattr(trainer, "findings", {}).get("training", ())),
        }
        for name, trainer, seconds, total in zip(case.contenders, trainers, times, totals, strict=True)
    }


def print_rows(case: str, measured: dict[str, Any]) -> None:
    for name, each in measured.items():
        times = f"{each['step_ms']:.1f} | {each['speed']:.2f} | {each['first_step_ms']:.0f}"
        print(f"| {case} | {name} | {times} | {each['settled_batch_size'] or ''} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}. Choose from {', '.join(CASES)}")
    if "DATA_DIR" not in os.environ:
        parser.error(f"set DATA_DIR to the folder that holds {' and '.join(LABEL_COLUMNS)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = {}
    if not options.json:
        print("| Case | Trainer | ms a step | Speed | First step, ms | Settled |\n" + "|---" * 6 + "|")
    for name in options.cases or CASES:
        results[name] = measure(CASES[name], options.steps, options.device, options.model)
        if not options.json:
            print_rows(name, results[name])
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()

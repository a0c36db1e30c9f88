"""Writes the random base model and the rows that the timed sweeps read."""

import csv
from pathlib import Path

from transformers import BertTokenizer

from trials.selftest.training import build_model, make_rows
from trials.selftest.workloads import Workload

VALIDATION_ROWS = 128
_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def write_inputs(folder: Path, workload: Workload, steps: int) -> None:
    words = [*_SPECIAL, *(f"w{index}" for index in range(len(_SPECIAL), workload.config["vocab_size"]))]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder / "model")
    build_model(workload, "cpu", has_dropout=True).base_model.save_pretrained(folder / "model")
    # The first word gives the class away, so that the score depends on the training.
    rows = [
        (
            " ".join(words[at] for at in [len(_SPECIAL) + row["labels"], *row["input_ids"]]),
            f"c{row['labels']}",
        )
        for row in make_rows(workload, VALIDATION_ROWS + steps * workload.batch_size)
    ]
    for name, part in (("validation", rows[:VALIDATION_ROWS]), ("train", rows[VALIDATION_ROWS:])):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *part])

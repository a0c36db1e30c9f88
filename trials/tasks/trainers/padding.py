"""Pads tokenized rows into a batch, several times as fast as the tokenizer does."""

from typing import Any

import numpy
import torch
from transformers import DataCollatorWithPadding


def pad_rows(tokenizer: Any, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Returns the tensors of `DataCollatorWithPadding`, to which it leaves a tokenizer's unusual inputs."""
    fillers = {
        "input_ids": tokenizer.pad_token_id,
        "attention_mask": 0,
        "token_type_ids": tokenizer.pad_token_type_id,
    }
    is_usual = {"input_ids", "attention_mask"} <= rows[0].keys() <= {*fillers, "labels"}
    if not is_usual or tokenizer.padding_side != "right" or fillers["input_ids"] is None:
        return dict(DataCollatorWithPadding(tokenizer)(rows))
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        name: _padded(column, fillers[name]) if name in fillers else torch.tensor(column)
        for name, column in columns.items()
    }


def pad_multi_label_rows(tokenizer: Any, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Binary cross-entropy takes its targets as floats, and a split holds them as integers."""
    batch = pad_rows(tokenizer, rows)
    return batch | {"labels": batch["labels"].float()}


def _padded(sequences: list[list[int]], filler: int) -> torch.Tensor:
    table = numpy.full((len(sequences), max(map(len, sequences))), filler, numpy.int64)
    for row, sequence in zip(table, sequences, strict=True):
        row[: len(sequence)] = sequence
    return torch.from_numpy(table)

"""Tells examples apart by their input, to hold some out and to find those that two splits share."""

import json
from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from trials.data.columns import is_answer
from trials.data.conversations.layouts import has_turns
from trials.data.conversations.messages import opening
from trials.spec import Role

HASH_BYTES = 8


class InputHasher:
    """Gives a seeded hash of a row's input texts. It never depends on other rows, or on the answer."""

    def __init__(self, roles: Sequence[Role], seed: int | str) -> None:
        self._prefix = f"{seed}\0"
        self._indices = [index for index, role in enumerate(roles) if not is_answer(role)]
        self._has_turns = has_turns(roles)

    def inputs(self, row: Sequence[Any]) -> list[str]:
        if self._has_turns:
            return [turn["content"].strip() for turn in opening(json.loads(row[0]))]
        values = (row[index] for index in self._indices)
        return [value.strip() if isinstance(value, str) else " ".join(value) for value in values]

    def __call__(self, row: Sequence[Any]) -> int:
        content = self._prefix + "\0".join(self.inputs(row))
        return int.from_bytes(blake2b(content.encode(), digest_size=HASH_BYTES).digest())


def is_held_out(input_hash: int, fraction: float) -> bool:
    return input_hash < fraction * 256**HASH_BYTES


def commonest_count(*hashes: "array[int]") -> int:
    """Returns how many rows have the input that most rows share."""
    return int(np.unique(np.concatenate(hashes), return_counts=True)[1].max())


def shared_rows(hashes: "array[int]", others: "array[int]") -> np.ndarray:
    """Returns the indices of the hashes that are also among the others."""
    ordered, sought = np.sort(np.asarray(others)), np.asarray(hashes)
    nearest = np.searchsorted(ordered, sought).clip(max=len(ordered) - 1)
    return np.flatnonzero(ordered[nearest] == sought)

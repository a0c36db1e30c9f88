"""The one way in which memory can fail a row."""

import torch


class RowTooLarge(torch.OutOfMemoryError):
    """An input that does not fit even alone. `index` is its position among the inputs, from 0."""

    def __init__(self, index: int, length: int, cause: str) -> None:
        super().__init__(index, length, cause)
        self.index = index
        self.length = length
        self.cause = cause

    @property
    def finding(self) -> str:
        return f"does not fit in memory even alone, at length {self.length} ({self.cause})"

    def __str__(self) -> str:
        return f"The input at index {self.index} {self.finding}"

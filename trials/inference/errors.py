"""Defines the error for an input that does not fit in memory."""

import torch


class RowTooLarge(torch.OutOfMemoryError):
    """Reports an input that does not fit in memory even alone.

    Args:
        index: Its position among the inputs, from 0.
        length: Its length in tokens.
        cause: Why it does not fit, usually the text of the out-of-memory error.
    """

    def __init__(self, index: int, length: int, cause: str) -> None:
        super().__init__(index, length, cause)
        self.index = index
        self.length = length
        self.cause = cause

    @property
    def finding(self) -> str:
        """Says what went wrong, without naming the input."""
        return f"does not fit in memory even alone, at length {self.length} ({self.cause})"

    def __str__(self) -> str:
        return f"The input at index {self.index} {self.finding}"

"""Defines the errors for a bad cell, and shortens values for messages."""

MAX_EXCERPT_LENGTH = 60


class CellError(Exception):
    """Says what is wrong with a value. The catcher puts the place and the column's name before it."""


class NoLabel(CellError):
    """Says that a cell has a mark, such as -1, which is known to be no class."""

    def __init__(self, mark: object) -> None:
        super().__init__(f"has {excerpt(mark)}, which stands for no label. Label the row, or delete it.")
        self.mark = mark


def excerpt(value: object) -> str:
    """Returns a value as a message shows it: quoted, on one line and short."""
    text = value if isinstance(value, str) else repr(value)
    short = text if len(text) <= MAX_EXCERPT_LENGTH else f"{text[:MAX_EXCERPT_LENGTH]}..."
    return repr(short) if isinstance(value, str) else short

"""Defines the error for a bad cell, and shortens values for messages."""

MAX_EXCERPT_LENGTH = 60


class CellError(Exception):
    """A bad value. Its message follows the name of the column, and the catcher adds the place."""


def excerpt(value: object) -> str:
    """A value as a message shows it: quoted, on one line and short."""
    if isinstance(value, str):
        return repr(_shortened(value))
    return _shortened(repr(value))


def _shortened(shown: str) -> str:
    return shown if len(shown) <= MAX_EXCERPT_LENGTH else f"{shown[:MAX_EXCERPT_LENGTH]}..."

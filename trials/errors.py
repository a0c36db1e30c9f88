"""Defines the errors for input that the user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_CHOICES_LISTED = 12


class InputError(Exception):
    """Reports bad usage, config or data. The message names the place and the fix, with no traceback."""


class SettingError(InputError):
    """Blames a dotted config key. The command adds the file and the line where the key was set."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the choice nearest to a mistyped name, or else lists the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    listed = list(by_lower_case.values())
    more = ", ..." if len(listed) > MAX_CHOICES_LISTED else "."
    return f"Choose from: {', '.join(listed[:MAX_CHOICES_LISTED])}{more}"

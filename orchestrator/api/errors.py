"""Defines the errors that the Python API raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.api.result import Sweep


class ConfigError(ValueError):
    """Reports a bad config, bad data or a failed smoke test. The message names the key and the fix."""


class SweepError(RuntimeError):
    """Reports that something other than its config has kept a sweep from its end.

    Attributes:
        sweep: The sweep as far as it got, which can be resumed. It is None if this call did not start it.
    """

    def __init__(self, message: str, sweep: "Sweep | None" = None) -> None:
        super().__init__(message)
        self.sweep = sweep

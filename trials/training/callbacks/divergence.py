"""Ends a trial whose training loss is no longer finite, without making each step wait for the device."""

import math

import torch

# One such loss may come from a batch without labels. Under fp16, the scaler skips the step and recovers.
STEPS_TO_DIVERGE = 3
STEPS_TO_DIVERGE_WITH_SCALER = 20
# A run that seldom logs trains at most this many steps in vain.
MAX_UNREAD_LOSSES = 50


class Diverged(Exception):
    pass


class LossMonitor:
    """Leaves the steps' losses on the device until they are logged. The step that it blames is the same."""

    def __init__(self, has_scaler: bool) -> None:
        self._patience = STEPS_TO_DIVERGE_WITH_SCALER if has_scaler else STEPS_TO_DIVERGE
        self._unread: list[tuple[int, torch.Tensor]] = []
        self._bad_steps = 0

    def add(self, step: int, loss: torch.Tensor) -> None:
        self._unread.append((step, loss.detach()))
        if loss.is_cpu or len(self._unread) == MAX_UNREAD_LOSSES:
            self.check()

    def check_mean(self, logged: float) -> None:
        """Takes the mean that Trainer has read. If that is finite, so was each of the losses."""
        if math.isfinite(logged) and self._unread:
            self._unread, self._bad_steps = [], 0
        self.check()

    def check(self) -> None:
        unread, self._unread = self._unread, []
        losses = torch.stack([loss.float().reshape(()) for _, loss in unread]).tolist() if unread else []
        for (step, _), loss in zip(unread, losses, strict=True):
            self._bad_steps = 0 if math.isfinite(loss) else self._bad_steps + 1
            if self._bad_steps == self._patience:
                raise Diverged(
                    f"the training loss was {loss} for {self._bad_steps} steps in a row, up to step {step}"
                )

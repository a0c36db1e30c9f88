"""Times a trial's first steps, and ends it there."""

import time
from typing import Any

from transformers import TrainerCallback

from trials.records import Timed
from trials.training.callbacks.reporter import Reporter, Send

MAX_STEPS, MAX_SECONDS = 12, 10


class DryRunOver(Exception):
    pass


class DryRunCallback(TrainerCallback):
    def __init__(self, reporter: Reporter, send: Send) -> None:
        self._reporter = reporter
        self._send = send
        self._began, self._examples_before = time.monotonic(), 0

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        now, examples, steps = time.monotonic(), self._reporter.examples_seen, state.global_step
        if steps == 1 and not control.should_training_stop:  # The first step's time includes the probes.
            self._began, self._examples_before = now, examples
        elif control.should_training_stop or steps > MAX_STEPS or now - self._began > MAX_SECONDS:
            seconds = now - self._began
            per_step = seconds / max(steps - 1, 1)
            self._send(Timed((examples - self._examples_before) / seconds, per_step * state.max_steps))
            raise DryRunOver

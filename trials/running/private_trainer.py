"""The private names of Trainer that checkpoints need."""

from pathlib import Path
from typing import Any


class Positioned:
    """Trainer takes a stream for one epoch, and would resume a later pass over it at the wrong row."""

    resume_position: tuple[int, int] | None = None  # the epoch to go on in, and the steps it has taken

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        derived = super()._init_training_state(*args, **kwargs)  # type: ignore[misc]
        return self.resume_position or derived


def checkpoint_folder(trainer: Any) -> Path:
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")


def write_checkpoint(trainer: Any) -> None:
    """Writes it to `checkpoint_folder`."""
    trainer._save_checkpoint(trainer.model, None)


def set_last_rates(schedule: Any, rates: list[float]) -> None:
    """Trainer logs these, and not the rates that the optimizer holds."""
    schedule._last_lr = rates

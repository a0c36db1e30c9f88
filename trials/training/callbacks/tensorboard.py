"""Writes a trial's metrics for TensorBoard, with the names and steps that they have in MLflow."""

from trials.records import Progress, Record
from trials.spec import TrialSpec


class TensorBoardLogger:
    def __init__(self, spec: TrialSpec, examples_seen: int) -> None:
        from tensorboardX import SummaryWriter

        spec.storage.receive(spec.tensorboard_dir)
        # TensorBoard hides what an earlier attempt wrote after the point from which this one resumes.
        first_new_step = examples_seen + 1 if examples_seen else 0
        earlier_files = len(list(spec.tensorboard_dir.glob("events.*")))
        self._writer = SummaryWriter(
            str(spec.tensorboard_dir),
            purge_step=first_new_step if earlier_files else None,
            filename_suffix=f".{earlier_files}",  # The rest of the name changes only once a second.
            flush_secs=10,
        )

    def write(self, record: Record) -> None:
        if isinstance(record, Progress):
            for name, value in record.metrics.items():
                self._writer.add_scalar(name, value, record.examples_seen)

    def close(self) -> None:
        self._writer.close()

"""A Trainer whose optimizer steps use exactly the requested examples, however little memory there is."""

from trials.batching.errors import BatchCollapsed, CannotSplit, TeammateFailed
from trials.batching.trainer import AutoBatchMixin, AutoBatchTrainer

__all__ = ["AutoBatchMixin", "AutoBatchTrainer", "BatchCollapsed", "CannotSplit", "TeammateFailed"]

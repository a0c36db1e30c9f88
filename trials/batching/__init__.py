"""Provides a Trainer whose optimizer steps use exactly the requested examples, however tight memory is."""

from trials.batching.errors import BatchCollapsed, CannotSplit, TeammateFailed
from trials.batching.trainer import AutoBatchMixin, AutoBatchTrainer

__all__ = ["AutoBatchMixin", "AutoBatchTrainer", "BatchCollapsed", "CannotSplit", "TeammateFailed"]

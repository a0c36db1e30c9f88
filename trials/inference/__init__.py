"""Runs pipelines and generation in micro-batches that fit in memory, with the same results.

It imports only torch, transformers, accelerate, their numpy, `trials.batching` and `trials.units`. The one
exception is `predicting.serving`, which re-exports `Served` for registered models.
"""

from trials.inference.errors import RowTooLarge
from trials.inference.generation import generate
from trials.inference.pipelines import run_pipeline

__all__ = ["RowTooLarge", "generate", "run_pipeline"]

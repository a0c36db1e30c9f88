"""Pipelines and generation that split their work when memory runs short, and give the same results."""

from trials.inference.errors import RowTooLarge
from trials.inference.generation import generate
from trials.inference.pipelines import run_pipeline

__all__ = ["RowTooLarge", "generate", "run_pipeline"]

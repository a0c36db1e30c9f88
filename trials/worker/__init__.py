"""Runs jobs in Ray actors and in their processes."""

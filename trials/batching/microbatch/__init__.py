"""Splits a batch into micro-batches."""

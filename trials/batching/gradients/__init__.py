"""Accumulates the gradients of micro-batches."""

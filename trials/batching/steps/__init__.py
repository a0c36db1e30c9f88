"""Runs training and evaluation steps in micro-batches."""

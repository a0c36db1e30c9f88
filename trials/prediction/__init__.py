"""Runs a saved model of a built-in task, row by row."""

"""Runs and opens sweeps for Python code, and holds what the commands share with it."""

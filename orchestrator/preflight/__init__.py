"""Checks the data, the model and the settings before any trial starts."""

"""Predictions of the built-in tasks from a saved model. Unlike its parent, it needs the whole project."""

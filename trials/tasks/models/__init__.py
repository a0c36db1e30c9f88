"""Loads and adapts the models of the built-in tasks."""

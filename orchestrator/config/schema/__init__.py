"""Declares the keys of a config and their types."""

"""Holds the parts of the default sampler."""

"""Turns a sweep's YAML config into checked settings and a search space."""

"""Collects the classes or tags of the data, and names those that would be misread."""

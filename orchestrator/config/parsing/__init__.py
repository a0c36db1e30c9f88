"""Turns a YAML file into a tree that knows its line numbers."""

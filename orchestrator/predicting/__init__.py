"""Runs the `predict` command, which turns a file of rows into a file of results and can be resumed."""

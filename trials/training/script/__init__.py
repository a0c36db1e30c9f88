"""Runs the user's own script, unmodified, as a trial."""

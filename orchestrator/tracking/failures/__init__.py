"""Tells what went wrong in a call to MLflow, and repeats the call if that may pass."""

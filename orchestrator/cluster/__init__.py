"""Executes attempts on Ray. No other package uses Ray Tune."""

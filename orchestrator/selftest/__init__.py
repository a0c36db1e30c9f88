"""Checks and times this machine or a cluster."""

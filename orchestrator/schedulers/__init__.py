"""Decides which trials to stop, retry or mutate."""

"""Keeps a sweep's record on disk, and derives its state and summary from it."""

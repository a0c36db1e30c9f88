"""Scores a saved model example by example, so that any resample of the examples has a score too."""

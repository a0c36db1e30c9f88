"""Retrains a custom Trainer, whose own code builds, feeds and scores each model."""

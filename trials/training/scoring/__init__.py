"""Scores a custom Trainer's saved model on its own test data, for `retrain`."""

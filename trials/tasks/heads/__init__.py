"""Turns the outputs of a saved model into the results of `predict` and of serving."""

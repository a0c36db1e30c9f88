"""Saves a model in the form that its users load, and checks that the saved one gives its score."""

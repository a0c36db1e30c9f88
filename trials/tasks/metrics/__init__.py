"""Implements each metric once, for the evaluation of a sweep and for `retrain`."""

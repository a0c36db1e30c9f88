"""Holds the parts of the Gaussian process sampler."""

"""Counts earlier sweeps' trials of the very same experiment, for `search.reuse`."""

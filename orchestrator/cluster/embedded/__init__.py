"""Starts Ray on this machine, for a sweep that has no cluster."""

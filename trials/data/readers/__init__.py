"""Reads each kind of source into a `Table` of raw cells."""

"""Builds the charts of the report."""

"""Checks a parsed tree against the schema, and fills in the defaults."""

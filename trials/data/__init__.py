"""Reads, checks and tokenises the user's data."""

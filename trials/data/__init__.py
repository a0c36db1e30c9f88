"""Reads, checks and tokenizes the user's data."""

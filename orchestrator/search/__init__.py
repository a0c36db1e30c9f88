"""Decides which values to try next."""

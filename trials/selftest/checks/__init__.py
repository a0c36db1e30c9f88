"""Holds the checks, each of which passes or fails."""

"""Holds the measurements of time and memory."""
